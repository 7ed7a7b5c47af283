add_library(poolshim_copy STATIC pointer.cpp repair.cpp ring.cpp stager.cpp workers.cpp)
target_link_libraries(poolshim_copy PUBLIC poolshim_log poolshim_pool)
set_target_properties(poolshim_copy PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
