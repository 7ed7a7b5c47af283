// cudaMemcpy.
#include <benchmark/benchmark.h>

#include <vector>

#include "runtime.hpp"
#include "timing.hpp"

namespace bench {
namespace {

// Shared by all copies and never freed. Every page is touched, so no copy pays for page faults.
struct Buffers {
  Buffers() { check(cudaMalloc(&device, gib)); }

  std::vector<char> pageable = std::vector<char>(gib, 1);
  void* device = nullptr;
};

Buffers& large_buffers() {
  static Buffers buffers;
  return buffers;
}

// A copy from pageable memory may return before its last bytes have arrived.
template <cudaMemcpyKind kind>
void copy_large(std::size_t bytes = gib) {
  void* const host = large_buffers().pageable.data();
  void* const device = large_buffers().device;
  constexpr bool up = kind == cudaMemcpyHostToDevice;
  check(cudaMemcpy(up ? device : host, up ? host : device, bytes, kind));
  check(cudaDeviceSynchronize());
}

template <cudaMemcpyKind kind>
void large_copy(benchmark::State& state) {
  [[maybe_unused]] static const bool warm = (copy_large<kind>(), true);
  while (state.KeepRunning()) copy_large<kind>();
}

// The smallest copy that is staged, from a buffer that stays in the CPU's cache: the driver's best.
template <cudaMemcpyKind kind>
void threshold_copy(benchmark::State& state) {
  time_warm(state, [] { copy_large<kind>(16 * mib); });
}

constexpr std::size_t small_bytes = 4 * kib;

void time_small_copy(benchmark::State& state, const void* host) {
  void* device = nullptr;
  check(cudaMalloc(&device, small_bytes));
  time_warm(state, [&] { check(cudaMemcpy(device, host, small_bytes, cudaMemcpyHostToDevice)); });
  check(cudaFree(device));
}

void small_pinned_copy(benchmark::State& state) {
  void* host = nullptr;
  check(cudaMallocHost(&host, small_bytes));
  time_small_copy(state, host);
  check(cudaFreeHost(host));
}

void small_pageable_copy(benchmark::State& state) {
  const std::vector<char> host(small_bytes, 1);
  time_small_copy(state, host.data());
}

[[maybe_unused]] const bool copies_added = [] {
  add_repeated("copy_4k_pinned", small_pinned_copy);
  add_repeated("copy_4k_pageable", small_pageable_copy);
  add_repeated("copy_16m_up", threshold_copy<cudaMemcpyHostToDevice>);
  add_repeated("copy_16m_down", threshold_copy<cudaMemcpyDeviceToHost>);
  add_single("copy_up", large_copy<cudaMemcpyHostToDevice>)->Repetitions(5);
  add_single("copy_down", large_copy<cudaMemcpyDeviceToHost>)->Repetitions(5);
  return true;
}();

}  // namespace
}  // namespace bench
