// Has no fallback in its own code. Under par_nosync, Thrust takes its scratch memory from
// cudaMallocAsync and turns to cudaMalloc when that fails. `poolshim matrix` shows it happen: the
// call is refused, and the program still passes. Older versions of Thrust use only cudaMalloc.
#include <thrust/execution_policy.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/scan.h>

#include <cstdio>
#include <cstdlib>

#include "check.cuh"

int main() {
  constexpr int count = 1 << 15;
  cudaStream_t stream = nullptr;
  int* sums = nullptr;
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaMalloc(&sums, count * sizeof *sums));

  const thrust::counting_iterator<int> first(0);
  thrust::inclusive_scan(thrust::cuda::par_nosync.on(stream), first, first + count, sums);

  int sum = 0;
  CHECK(cudaMemcpyAsync(&sum, sums + count - 1, sizeof sum, cudaMemcpyDeviceToHost, stream));
  CHECK(cudaStreamSynchronize(stream));
  CHECK(cudaFree(sums));
  CHECK(cudaStreamDestroy(stream));
  std::printf("sum %d\n", sum);
  return sum == count * (count - 1) / 2 ? EXIT_SUCCESS : EXIT_FAILURE;
}
