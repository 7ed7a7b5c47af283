add_library(poolshim_trace STATIC trace.cpp)
target_link_libraries(poolshim_trace PUBLIC poolshim_base poolshim_log)
