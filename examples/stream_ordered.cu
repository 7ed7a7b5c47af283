// Two streams allocate, compute and free without ever waiting for the device in between. On a GPU
// with no memory pools, this stops at its first cudaMallocAsync unless poolshim is preloaded.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>

#include "check.cuh"

using Number = unsigned long long;

__global__ void write_multiples(Number* numbers, unsigned count, Number factor) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) numbers[i] = i * factor;
}

__global__ void add_up(const Number* numbers, unsigned count, Number* total) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) atomicAdd(total, numbers[i]);
}

// Adds 0, factor, 2 factor ... to the total, through a buffer that exists only for this step.
void add_multiples(unsigned count, Number factor, Number* total, cudaStream_t stream) {
  constexpr unsigned threads = 256;
  const unsigned blocks = (count + threads - 1) / threads;
  Number* numbers = nullptr;
  CHECK(cudaMallocAsync(&numbers, count * sizeof *numbers, stream));
  write_multiples<<<blocks, threads, 0, stream>>>(numbers, count, factor);
  add_up<<<blocks, threads, 0, stream>>>(numbers, count, total);
  CHECK(cudaGetLastError());
  CHECK(cudaFreeAsync(numbers, stream));
}

int main() {
  cudaStream_t streams[2] = {};  // The first stays the default stream.
  CHECK(cudaStreamCreateWithFlags(&streams[1], cudaStreamNonBlocking));

  Number* total = nullptr;
  CHECK(cudaMallocAsync(&total, sizeof *total, streams[0]));
  CHECK(cudaMemsetAsync(total, 0, sizeof *total, streams[0]));
  CHECK(cudaStreamSynchronize(streams[0]));

  Number expected = 0;
  for (unsigned step = 0; step < 40; ++step) {
    const unsigned count = 1U << (step / 2 + 1);
    add_multiples(count, step + 1, total, streams[step % 2]);
    expected += Number{count} * (count - 1) / 2 * (step + 1);
  }

  Number result = 0;
  CHECK(cudaDeviceSynchronize());
  CHECK(cudaMemcpy(&result, total, sizeof result, cudaMemcpyDeviceToHost));
  CHECK(cudaFree(total));
  CHECK(cudaStreamDestroy(streams[1]));
  std::printf("total %llu, expected %llu\n", result, expected);
  return result == expected ? EXIT_SUCCESS : EXIT_FAILURE;
}
