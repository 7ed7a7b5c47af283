// A function that takes any resource through CCCL's resource_ref, and knows nothing of poolshim.
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <cuda/memory_resource>
#include <poolshim/memory_resource.hpp>
#include <string>

#if CCCL_VERSION >= 3001000
using DeviceResourceRef = cuda::mr::synchronous_resource_ref<cuda::mr::device_accessible>;
#else
using DeviceResourceRef = cuda::mr::resource_ref<cuda::mr::device_accessible>;
#endif

bool survives_a_round_trip(const std::string& text, DeviceResourceRef resource) {
#if CCCL_VERSION >= 3001000
  void* block = resource.allocate_sync(text.size(), 1);
#else
  void* block = resource.allocate(text.size(), 1);
#endif
  std::string back(text.size(), '?');
  const bool copied =
      cudaMemcpy(block, text.data(), text.size(), cudaMemcpyDefault) == cudaSuccess &&
      cudaMemcpy(back.data(), block, text.size(), cudaMemcpyDefault) == cudaSuccess;
#if CCCL_VERSION >= 3001000
  resource.deallocate_sync(block, text.size(), 1);
#else
  resource.deallocate(block, text.size(), 1);
#endif
  std::printf("%s\n", back.c_str());
  return copied && back == text;
}

int main() {
  poolshim::device_memory_pool device_pool(0);
  poolshim::pinned_memory_pool pinned_pool;

  poolshim::cuda_memory_resource plain;
  poolshim::device_memory_resource device(device_pool);
  poolshim::pinned_memory_resource pinned(pinned_pool);

  const bool all_survive = survives_a_round_trip("through cudaMalloc", plain) &&
                           survives_a_round_trip("through a device pool", device) &&
                           survives_a_round_trip("through a pinned pool", pinned);
  return all_survive ? EXIT_SUCCESS : EXIT_FAILURE;
}
