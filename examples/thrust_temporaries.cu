// Thrust takes its temporary storage from a pool, so sorting calls neither cudaMalloc nor cudaFree.
// This needs no preload, even on a GPU with no memory pools.
#include <cuda_runtime.h>
#include <thrust/execution_policy.h>
#include <thrust/sort.h>
#include <thrust/system/cuda/error.h>
#include <thrust/system_error.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <poolshim/memory_resource.hpp>
#include <vector>

// All that Thrust asks of an allocator for temporary storage.
struct TemporaryAllocator {
  using value_type = char;

  char* allocate(std::ptrdiff_t bytes) {
    ++allocations;
    return static_cast<char*>(resource.allocate(stream, bytes));
  }
  void deallocate(char* block, std::size_t bytes) { resource.deallocate(stream, block, bytes); }

  poolshim::device_memory_resource resource;
  cudaStream_t stream;
  int allocations = 0;
};

void check(cudaError_t error) {
  if (error != cudaSuccess) throw thrust::system_error(error, thrust::cuda_category());
}

bool sort_on_device(cudaStream_t stream) {
  constexpr std::size_t count = 1 << 20;
  constexpr std::size_t bytes = count * sizeof(int);

  poolshim::device_memory_pool device_pool(0);
  poolshim::pinned_memory_pool pinned_pool;
  const poolshim::device_memory_resource device(device_pool);
  const poolshim::host_allocator<int> pinned(pinned_pool, stream);

  int* keys = static_cast<int*>(device.allocate(stream, bytes));
  {
    std::vector<int, poolshim::host_allocator<int>> descending(count, pinned);
    std::iota(descending.rbegin(), descending.rend(), 1);
    check(cudaMemcpyAsync(keys, descending.data(), bytes, cudaMemcpyDefault, stream));
  }  // The copy may not have begun, but the vector's memory stays until it is done.

  TemporaryAllocator temporaries{device, stream};
  thrust::sort(thrust::cuda::par_nosync(temporaries).on(stream), keys, keys + count);

  std::vector<int, poolshim::host_allocator<int>> sorted(count, pinned);
  check(cudaMemcpyAsync(sorted.data(), keys, bytes, cudaMemcpyDefault, stream));
  device.deallocate(stream, keys, bytes);
  check(cudaStreamSynchronize(stream));

  std::printf("sorted %d to %d with %d temporary block(s)\n", sorted.front(), sorted.back(),
              temporaries.allocations);
  return temporaries.allocations > 0 && sorted.front() == 1 && sorted.back() == count &&
         std::is_sorted(sorted.begin(), sorted.end());
}

int main() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const bool is_right = sort_on_device(stream);
  check(cudaStreamDestroy(stream));
  return is_right ? EXIT_SUCCESS : EXIT_FAILURE;
}
