// The work on which stream-ordered allocators are compared: the same code times them all.
//
// An Allocator is a handle to one allocator that the whole process shares. Any thread may make one
// and call:
//   void* allocate(std::size_t bytes, cudaStream_t stream);
//   void free(void* block, std::size_t bytes, cudaStream_t stream);
#pragma once

#include <benchmark/benchmark.h>

#include <chrono>
#include <cstddef>
#include <string>

#include "population.hpp"
#include "runtime.hpp"
#include "timing.hpp"

namespace bench {

using Clock = std::chrono::steady_clock;

template <class Allocator>
void allocate_and_free(Allocator& allocator, std::size_t bytes, cudaStream_t stream) {
  allocator.free(allocator.allocate(bytes, stream), bytes, stream);
}

template <class Allocator>
void pair(benchmark::State& state) {
  Allocator allocator;
  const Stream stream;
  time_warm(state, [&] { allocate_and_free(allocator, 4 * kib, stream.get()); });
}

// Each thread reads the clock itself, since Google Benchmark's own figure is divided by the number
// of threads. They start together and make the same number of pairs.
template <class Allocator>
void pair_on_each_thread(benchmark::State& state) {
  Allocator allocator;
  const Stream stream;
  const auto make_pairs = [&](benchmark::IterationCount count) {
    for (; count > 0; --count) allocate_and_free(allocator, 4 * kib, stream.get());
  };
  make_pairs(16);

  std::chrono::duration<double, std::nano> elapsed{};
  while (state.KeepRunningBatch(state.max_iterations)) {
    const auto start = Clock::now();
    make_pairs(state.max_iterations);
    elapsed = Clock::now() - start;
  }
  state.counters["thread_time"] = benchmark::Counter(
      elapsed.count() / static_cast<double>(state.max_iterations), benchmark::Counter::kAvgThreads);
}

// A freshly filled heap has no holes. The time limit spares a slow allocator some of its
// fragmentation, which is in its favour.
template <class Allocator>
void age(Population<Allocator>& population) {
  const auto deadline = Clock::now() + std::chrono::seconds(1);
  for (std::size_t done = 0; done < 2 * population.count() && Clock::now() < deadline; ++done) {
    population.replace_one();
  }
}

// Filling or emptying takes some allocators seconds, so the repetitions share a population, and the
// last one is never freed.
template <class Allocator>
Population<Allocator>& aged_population(std::size_t count, std::size_t largest) {
  static Population<Allocator>* population = nullptr;
  if (population == nullptr || population->count() != count) {
    delete population;
    population = new Population<Allocator>(count, largest);
    age(*population);
  }
  return *population;
}

template <class Allocator, std::size_t count, std::size_t largest>
void replace(benchmark::State& state) {
  Population<Allocator>& population = aged_population<Allocator>(count, largest);
  time_warm(state, [&] { population.replace_one(); });
}

template <class Allocator>
void add_workloads(const std::string& prefix) {
  add_repeated(prefix + "pair", pair<Allocator>);
  add_repeated(prefix + "threads", pair_on_each_thread<Allocator>)->Threads(8);
  add_repeated(prefix + "replace_large", replace<Allocator, 1'000, 4 * mib>);
  add_repeated(prefix + "replace_small", replace<Allocator, 100'000, 64 * kib>);
}

}  // namespace bench
