// How long and how often a benchmark runs. scripts/bench takes the median of the repetitions.
#pragma once

#include <benchmark/benchmark.h>

#include <string>

namespace bench {

// Google Benchmark calls `function` anew for each repetition, and while it looks for a number of
// iterations that fills one.
template <class Function>
auto* add_repeated(const std::string& name, Function function) {
  return benchmark::RegisterBenchmark(name.c_str(), function)
      ->UseRealTime()
      ->MinTime(0.03)
      ->Repetitions(5);
}

// For work that depends on what the process has done before, and so cannot be repeated in it.
template <class Function>
auto* add_single(const std::string& name, Function function) {
  return benchmark::RegisterBenchmark(name.c_str(), function)->UseRealTime()->Iterations(1);
}

// Times `step`, after one call that pays for whatever happens only the first time.
template <class Step>
void time_warm(benchmark::State& state, Step step) {
  step();
  while (state.KeepRunning()) step();
}

}  // namespace bench
