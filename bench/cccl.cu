// What needs nvcc: CUB's caching allocator as a peer, and Thrust as a user of cudaMalloc.
#include <benchmark/benchmark.h>
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/sort.h>

#include <cub/util_allocator.cuh>
#include <random>
#include <vector>

#include "runtime.hpp"
#include "timing.hpp"
#include "workloads.hpp"

namespace bench {
namespace {

class CubCache {
 public:
  void* allocate(std::size_t bytes, cudaStream_t stream) {
    void* block = nullptr;
    check(cache_.DeviceAllocate(0, &block, bytes, stream));
    return block;
  }

  void free(void* block, std::size_t /*bytes*/, cudaStream_t /*stream*/) {
    check(cache_.DeviceFree(0, block));
  }

 private:
  // Powers of two from 512 bytes, with no limit. The defaults would cache no block above 2 MiB, and
  // only 6 MiB in all.
  static cub::CachingDeviceAllocator& shared() {
    static auto* const cache = new cub::CachingDeviceAllocator(/*bin_growth=*/2U, /*min_bin=*/9U);
    return *cache;
  }

  cub::CachingDeviceAllocator& cache_ = shared();
};

void sort_and_reduce(benchmark::State& state) {
  std::minstd_rand random;
  std::vector<int> values(1'000'000);
  for (int& value : values) value = static_cast<int>(random());
  const thrust::device_vector<int> unsorted(values.begin(), values.end());
  thrust::device_vector<int> work(values.size());

  time_warm(state, [&] {
    check(cudaMemcpyAsync(work.data().get(), unsorted.data().get(), values.size() * sizeof(int),
                          cudaMemcpyDeviceToDevice));
    thrust::sort(work.begin(), work.end());
    long long sum = thrust::reduce(work.begin(), work.end(), 0LL);
    benchmark::DoNotOptimize(sum);
  });
}

[[maybe_unused]] const bool added = [] {
  add_repeated("thrust", sort_and_reduce);
  add_workloads<CubCache>("cub_");
  return true;
}();

}  // namespace
}  // namespace bench
