// A libcuda.so.1 with one device, which goes wrong in the way that FAULT names.
#include <cuda.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

CUresult cuInit(unsigned int /*flags*/) {
  const std::string_view fault = std::getenv("FAULT");
  while (fault == "hang") pause();
  if (fault == "crash") {
    std::fputs("last words\n", stderr);
    std::abort();
  }
  if (fault == "stub") return CUDA_ERROR_STUB_LIBRARY;
  return fault == "no_device" ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = 12040;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = 1;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice /*device*/) {
  std::snprintf(name, length, "\"odd\"\n\x1b[2J\xff");
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice /*device*/) {
  *bytes = 1 << 30;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* /*value*/, CUdevice_attribute /*attribute*/,
                              CUdevice /*device*/) {
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* /*context*/, CUdevice /*device*/) {
  return CUDA_ERROR_DEVICE_UNAVAILABLE;
}
