cmake_minimum_required(VERSION 3.24)
project(poolshim VERSION 0.1.0 LANGUAGES C CXX ASM)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# The libraries' headers take longer to compile than the code does, so each target is one unit.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wshadow>")
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-ffunction-sections;-fdata-sections>")

include(GNUInstallDirs)
include(cmake/dependencies.cmake)
include(cmake/sanitizers.cmake)

# Link-time optimisation is for the product only. It is limited to g++, whose linker plugin lets
# the tests use the same static libraries without it.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT POOLSHIM_SANITIZE)
  set(CMAKE_INTERPROCEDURAL_OPTIMIZATION_RELEASE ON)
endif()
add_subdirectory(src)
add_subdirectory(shim)
unset(CMAKE_INTERPROCEDURAL_OPTIMIZATION_RELEASE)

option(POOLSHIM_BUILD_CLI "Build the poolshim command" ${PROJECT_IS_TOP_LEVEL})
if(POOLSHIM_BUILD_CLI)
  add_subdirectory(src/cli)
endif()

install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR})
if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(packaging)
endif()

option(BUILD_TESTING "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
if(BUILD_TESTING AND PROJECT_IS_TOP_LEVEL)
  enable_testing()
  include(cmake/testing.cmake)
  add_subdirectory(tests)
  include(cmake/demo.cmake)
  # These run only on a GPU, so a sanitizer or cross build would make them for nothing.
  if(NOT POOLSHIM_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
    include(cmake/cuda_programs.cmake)
    add_subdirectory(examples)
    add_subdirectory(bench)
    add_subdirectory(tests/gpu)
  endif()
endif()
