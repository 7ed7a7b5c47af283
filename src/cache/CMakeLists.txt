add_library(poolshim_cache STATIC allocation_cache.cpp pinning.cpp)
target_link_libraries(poolshim_cache PUBLIC poolshim_pool)
