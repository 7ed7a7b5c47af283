add_library(poolshim_shim SHARED
  asan_defaults.cpp
  dlsym_entry.S
  dlsym_filter.cpp
  exports.cpp
  loaded_object.cpp
  preload_warning.cpp
  proc_address.cpp
  symbol_lookup.cpp)
target_link_libraries(poolshim_shim PRIVATE poolshim_emulate poolshim_log poolshim_stack)
set_source_files_properties(asan_defaults.cpp dlsym_filter.cpp PROPERTIES
  COMPILE_OPTIONS -fno-sanitize=all)
# A forced unwind has no exception object, so the handler in forward.hpp binds a null reference.
set_source_files_properties(exports.cpp proc_address.cpp PROPERTIES
  COMPILE_OPTIONS -fno-sanitize=null)

set(version_script ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(poolshim_shim PROPERTIES
  OUTPUT_NAME poolshim
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  LINK_DEPENDS ${version_script}
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON)

# -Bsymbolic makes the address of an export ours even where the program defines the same name.
target_link_options(poolshim_shim PRIVATE
  LINKER:--version-script=${version_script},-Bsymbolic,--gc-sections,--as-needed
  LINKER:-z,nodelete,-z,now)

# A sanitizer has to intercept the C++ runtime, so there it stays shared.
if(NOT POOLSHIM_SANITIZE)
  target_link_options(poolshim_shim PRIVATE -static-libstdc++ -static-libgcc LINKER:-z,defs)
endif()

install(TARGETS poolshim_shim LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
