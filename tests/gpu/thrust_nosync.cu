// Runs a Thrust scan behind a kernel that waits for the CPU, and prints whether the scan's call
// returned first. It does only if its scratch memory is allocated and freed without waiting.
#include <thrust/execution_policy.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/scan.h>

#include "program.cuh"

using Number = unsigned long long;

__global__ void wait_for(const volatile int* open) {
  constexpr Number limit = 10'000'000'000;
  for (const Number start = nanoseconds(); !*open && nanoseconds() - start < limit;) {
  }
}

void scan(Number first, Number count, Number* sums, cudaStream_t stream) {
  const thrust::counting_iterator<Number> begin(first);
  thrust::inclusive_scan(thrust::cuda::par_nosync.on(stream), begin, begin + count, sums);
}

int main() {
  constexpr Number count = 1 << 20;
  cudaStream_t stream = new_stream();
  Number* sums = nullptr;
  int* pinned = nullptr;
  CHECK(cudaMallocAsync(&sums, count * sizeof *sums, stream));
  CHECK(cudaMallocHost(&pinned, sizeof *pinned));
  volatile int* open = pinned;

  // A kernel is loaded at its first launch, and that waits for the device.
  *open = 1;
  wait_for<<<1, 1, 0, stream>>>(open);
  scan(0, count, sums, stream);
  CHECK(cudaStreamSynchronize(stream));

  *open = 0;
  wait_for<<<1, 1, 0, stream>>>(open);
  cudaEvent_t unblocked = nullptr;
  CHECK(cudaEventCreateWithFlags(&unblocked, cudaEventDisableTiming));
  CHECK(cudaEventRecord(unblocked, stream));
  scan(1, count, sums, stream);
  const bool blocked = cudaEventQuery(unblocked) == cudaErrorNotReady;
  *open = 1;

  Number last = 0;
  CHECK(cudaMemcpyAsync(&last, sums + count - 1, sizeof last, cudaMemcpyDeviceToHost, stream));
  CHECK(cudaFreeAsync(sums, stream));
  CHECK(cudaStreamSynchronize(stream));
  std::printf("%s, sum %llu\n", blocked ? "returned while blocked" : "waited", last);
}
