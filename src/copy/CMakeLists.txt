add_library(poolshim_copy STATIC pointer.cpp repair.cpp ring.cpp stager.cpp workers.cpp)
target_link_libraries(poolshim_copy PUBLIC poolshim_log poolshim_pool)
