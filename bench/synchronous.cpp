// cudaMalloc and cudaMallocHost.
#include <benchmark/benchmark.h>

#include "runtime.hpp"
#include "timing.hpp"

namespace bench {
namespace {

void malloc_pair(benchmark::State& state) {
  time_warm(state, [] {
    void* block = nullptr;
    check(cudaMalloc(&block, 64 * mib));
    check(cudaFree(block));
  });
}

template <std::size_t bytes>
void pinned_pair(benchmark::State& state) {
  time_warm(state, [] {
    void* block = nullptr;
    check(cudaMallocHost(&block, bytes));
    check(cudaFreeHost(block));
  });
}

// Right only in a process that has pinned nothing yet.
void first_pinning(benchmark::State& state) {
  void* block = nullptr;
  while (state.KeepRunning()) check(cudaMallocHost(&block, gib));
  check(cudaFreeHost(block));
}

[[maybe_unused]] const bool synchronous_added = [] {
  add_single("first_pinning", first_pinning);
  add_repeated("malloc_pair", malloc_pair);
  add_repeated("pinned_1m", pinned_pair<mib>);
  add_repeated("pinned_64m", pinned_pair<64 * mib>);
  return true;
}();

}  // namespace
}  // namespace bench
