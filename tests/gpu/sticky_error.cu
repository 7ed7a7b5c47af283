// Prints what each call returns after a kernel has trapped.
#include <initializer_list>

#include "program.cuh"

__global__ void trap() { __trap(); }

void report(const char* call, cudaError_t error) { std::printf("%s: %d\n", call, error); }

int main() {
  constexpr std::size_t small = 1000;
  constexpr std::size_t large = 8 << 20;
  cudaStream_t stream = new_stream();
  void* pinned = nullptr;
  void* small_block = nullptr;
  void* large_block = nullptr;
  void* block = nullptr;
  CHECK(cudaMallocHost(&pinned, small));
  CHECK(cudaMallocAsync(&small_block, small, stream));
  CHECK(cudaMallocAsync(&large_block, large, stream));

  // With idle blocks at hand, an allocator has no need to ask the driver, which knows of the error.
  cudaMemPool_t pool = nullptr;
  unsigned long long keep_everything = ~0ULL;
  CHECK(cudaDeviceGetMemPool(&pool, 0));
  CHECK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_everything));
  for (const std::size_t bytes : {small, large}) {
    CHECK(cudaMallocAsync(&block, bytes, stream));
    CHECK(cudaFreeAsync(block, stream));
  }

  trap<<<1, 1, 0, stream>>>();
  report("synchronise", cudaStreamSynchronize(stream));
  report("allocate small", cudaMallocAsync(&block, small, stream));
  report("allocate large", cudaMallocAsync(&block, large, stream));
  report("free small", cudaFreeAsync(small_block, stream));
  report("free large", cudaFreeAsync(large_block, stream));
  report("free pinned", cudaFreeHost(pinned));
  cudaStreamCaptureStatus status{};
  report("is capturing", cudaStreamIsCapturing(stream, &status));
}
