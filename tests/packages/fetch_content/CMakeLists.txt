# A project that takes poolshim from the git repository at POOLSHIM_URL.
cmake_minimum_required(VERSION 3.24)
project(consumer LANGUAGES CXX)

include(FetchContent)
FetchContent_Declare(poolshim GIT_REPOSITORY ${POOLSHIM_URL} GIT_TAG ${POOLSHIM_COMMIT})
FetchContent_MakeAvailable(poolshim)

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE poolshim::poolshim)
file(GENERATE OUTPUT shim_path CONTENT $<TARGET_FILE:poolshim_shim>)
