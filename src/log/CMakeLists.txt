add_library(poolshim_log STATIC calling_library.cpp lines.cpp log.cpp sink.cpp)
target_link_libraries(poolshim_log
  PUBLIC poolshim_base poolshim_config
  PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
# The exit handler that writes the summary must not be unloaded by dlclose.
target_link_options(poolshim_log INTERFACE LINKER:-z,nodelete)
