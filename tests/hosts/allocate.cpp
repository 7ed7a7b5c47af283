// Opens the driver as the runtime does, and allocates in both ways. Under a profile without pools
// it succeeds only through the shim.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "driver/cuda_api.hpp"

namespace {

template <typename Function, typename... Arguments>
void call(const char* symbol, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto function = reinterpret_cast<Function>(dlsym(driver, symbol));
  const CUresult result = function != nullptr ? function(arguments...) : CUDA_ERROR_NOT_FOUND;
  if (result == CUDA_SUCCESS) return;
  std::printf("%s failed with %d\n", symbol, result);
  std::exit(1);
}

#define CALL(symbol, ...) call<decltype(&(symbol))>(#symbol, __VA_ARGS__)

}  // namespace

int main() {
  CUcontext context = nullptr;
  CUdeviceptr block = 0;
  CALL(cuInit, 0U);
  CALL(cuDevicePrimaryCtxRetain, &context, 0);
  CALL(cuCtxSetCurrent, context);
  CALL(cuMemAlloc_v2, &block, 4096U);
  CALL(cuMemFree_v2, block);
  std::puts("allocating asynchronously");
  CALL(cuMemAllocAsync, &block, 4096U, nullptr);
  CALL(cuMemFreeAsync, block, nullptr);
  CALL(cuStreamSynchronize, nullptr);
  std::puts("allocated");
}
