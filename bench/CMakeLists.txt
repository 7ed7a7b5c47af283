find_package(benchmark QUIET)
if(NOT benchmark_FOUND)
  message(STATUS "Google Benchmark was not found, so poolshim_bench is not built")
  return()
endif()

add_executable(poolshim_bench main.cpp async.cpp)
target_link_libraries(poolshim_bench PRIVATE benchmark::benchmark CUDA::cudart_static)
