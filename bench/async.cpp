// Stream-ordered allocation.
#include <benchmark/benchmark.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>
#include <random>
#include <vector>

#include "runtime.hpp"

namespace bench {
namespace {

// The setting at which the driver's pool is fastest.
void keep_all_idle_memory() {
  cudaMemPool_t pool = nullptr;
  std::uint64_t threshold = UINT64_MAX;
  check(cudaDeviceGetDefaultMemPool(&pool, 0));
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
}

double resident_bytes() {
  double mapped_pages = 0;
  double resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * static_cast<double>(sysconf(_SC_PAGESIZE));
}

void allocate_and_free(benchmark::State& state) {
  const auto bytes = static_cast<std::size_t>(state.range(0));
  keep_all_idle_memory();
  const Stream stream;
  stream.free(stream.allocate(bytes));
  for ([[maybe_unused]] auto iteration : state) stream.free(stream.allocate(bytes));
}
BENCHMARK(allocate_and_free)->Arg(4096);

// Replaces random live blocks, and counts the free and the allocation as an iteration each. The
// host memory is right only in a fresh process, since an allocator keeps what it has once used:
// hence the fixed number of iterations, with which this runs just once.
void live_blocks(benchmark::State& state) {
  constexpr std::size_t bytes = 512;
  keep_all_idle_memory();
  const Stream stream;
  stream.free(stream.allocate(bytes));

  std::vector<void*> blocks(static_cast<std::size_t>(state.range(0)));
  const double before = resident_bytes();
  for (void*& block : blocks) block = stream.allocate(bytes);
  state.counters["host_bytes_per_block"] =
      (resident_bytes() - before) / static_cast<double>(blocks.size());

  std::minstd_rand random;  // Unseeded, for the same work in every run.
  while (state.KeepRunningBatch(2)) {
    void*& block = blocks[random() % blocks.size()];
    stream.free(block);
    block = stream.allocate(bytes);
  }
  for (void* block : blocks) stream.free(block);
}
BENCHMARK(live_blocks)->Arg(100'000)->Arg(1'000'000)->Iterations(200'000);

}  // namespace
}  // namespace bench
