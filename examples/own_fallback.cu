// Asks whether the device has memory pools, and uses cudaMalloc where it has not. A developer with
// a recent GPU never sees that branch run, unless `poolshim matrix` takes it.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "check.cuh"

class Allocator {
 public:
  Allocator(int device, cudaStream_t stream) : stream_(stream) {
    // A driver before 11.2 does not know the attribute.
    if (cudaDeviceGetAttribute(&has_pools_, cudaDevAttrMemoryPoolsSupported, device) !=
        cudaSuccess) {
      cudaGetLastError();
      has_pools_ = 0;
    }
  }

  const char* name() const { return has_pools_ ? "cudaMallocAsync" : "cudaMalloc"; }

  int* allocate(std::size_t bytes) const {
    int* block = nullptr;
    CHECK(has_pools_ ? cudaMallocAsync(&block, bytes, stream_) : cudaMalloc(&block, bytes));
    return block;
  }

  void free(int* block) const {
    CHECK(has_pools_ ? cudaFreeAsync(block, stream_) : cudaFree(block));
  }

 private:
  cudaStream_t stream_;
  int has_pools_ = 0;
};

__global__ void write_indices(int* numbers) { numbers[threadIdx.x] = threadIdx.x; }

int main() {
  constexpr int count = 256;
  constexpr std::size_t bytes = count * sizeof(int);
  cudaStream_t stream = nullptr;
  CHECK(cudaStreamCreate(&stream));
  const Allocator allocator(0, stream);

  std::vector<int> numbers(count);
  int* block = allocator.allocate(bytes);
  write_indices<<<1, count, 0, stream>>>(block);
  CHECK(cudaGetLastError());
  CHECK(cudaMemcpyAsync(numbers.data(), block, bytes, cudaMemcpyDeviceToHost, stream));
  allocator.free(block);
  CHECK(cudaStreamSynchronize(stream));
  CHECK(cudaStreamDestroy(stream));

  const int sum = std::accumulate(numbers.begin(), numbers.end(), 0);
  std::printf("sum %d, with %s\n", sum, allocator.name());
  return sum == count * (count - 1) / 2 ? EXIT_SUCCESS : EXIT_FAILURE;
}
