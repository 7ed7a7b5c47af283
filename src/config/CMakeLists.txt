add_library(poolshim_config STATIC options.cpp values.cpp)
target_link_libraries(poolshim_config PUBLIC poolshim_base)
