find_package(CUDAToolkit 12)
if(NOT CUDAToolkit_FOUND)
  message(FATAL_ERROR
    "poolshim needs the CUDA toolkit, version 12 or later, but no GPU or driver to build. "
    "Install it from https://developer.nvidia.com/cuda-downloads, then put its nvcc on PATH or "
    "pass -DCUDAToolkit_ROOT=<its folder>.")
endif()

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)
