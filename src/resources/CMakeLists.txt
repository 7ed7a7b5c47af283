# The library behind include/poolshim. It holds the shim's layers but exports no driver symbol, so
# linking it changes none of the program's own calls.
add_library(poolshim_resources SHARED
  connection.cpp context.cpp exports.cpp idle_stream.cpp pool.cpp private_layers.cpp)
add_library(poolshim::poolshim ALIAS poolshim_resources)
target_link_libraries(poolshim_resources PRIVATE poolshim_log poolshim_route poolshim_stack)
target_include_directories(poolshim_resources PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(poolshim_resources INTERFACE cxx_std_17)
# CCCL 3.0 and older hide <cuda/memory_resource> without it.
target_compile_definitions(poolshim_resources INTERFACE
  LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)
# A forced unwind has no exception object, so its handler binds a null reference.
set_source_files_properties(exports.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=null)

set(version_script ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(poolshim_resources PROPERTIES
  EXPORT_NAME poolshim
  SOVERSION 0
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  LINK_DEPENDS ${version_script})
target_link_options(poolshim_resources PRIVATE
  LINKER:--version-script=${version_script},--gc-sections,--as-needed
  LINKER:-z,nodelete,-z,now)

# A sanitizer has to intercept the C++ runtime, so there it stays shared.
if(NOT POOLSHIM_SANITIZE)
  target_link_options(poolshim_resources PRIVATE -static-libstdc++ -static-libgcc LINKER:-z,defs)
endif()

include(CMakePackageConfigHelpers)
write_basic_package_version_file(poolshim-config-version.cmake COMPATIBILITY SameMinorVersion)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/poolshim)
install(TARGETS poolshim_resources EXPORT poolshim
        LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT resources)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/poolshim
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} COMPONENT resources)
install(EXPORT poolshim NAMESPACE poolshim:: FILE poolshim-targets.cmake
        DESTINATION ${package_directory} COMPONENT resources)
install(FILES poolshim-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/poolshim-config-version.cmake
        DESTINATION ${package_directory} COMPONENT resources)
