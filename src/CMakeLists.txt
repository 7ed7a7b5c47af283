# What every layer compiles with. The toolkit gives headers only: nothing here links to CUDA.
add_library(poolshim_base INTERFACE)
target_include_directories(poolshim_base INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(poolshim_base SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(poolshim_base INTERFACE fmt::fmt-header-only Threads::Threads)

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

add_subdirectory(driver)
add_subdirectory(stack)
add_subdirectory(config)
add_subdirectory(log)
add_subdirectory(emulate)
add_subdirectory(trace)
add_subdirectory(pool)
add_subdirectory(graph)
add_subdirectory(route)
add_subdirectory(copy)
