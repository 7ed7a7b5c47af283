// Without arguments, or with Google Benchmark's own, this is an ordinary Google Benchmark program.
// Given names, it runs those benchmarks in that order and reports to scripts/bench.
#include <benchmark/benchmark.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "runtime.hpp"

namespace {

// One JSON object a repetition, so that a crash or a time limit loses nothing that came before.
class LineReporter : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context&) override { return true; }

  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      if (run.run_type != Run::RT_Iteration) continue;
      std::printf(R"({"benchmark": "%s", "figures": {"time": %.9g)",
                  run.run_name.function_name.c_str(), run.GetAdjustedRealTime());
      for (const auto& [name, counter] : run.counters) {
        std::printf(R"(, "%s": %.9g)", name.c_str(), counter.value);
      }
      std::puts("}}");
    }
    std::fflush(stdout);
  }
};

// Also makes the context, so that no benchmark pays for it.
std::string start_gpu() {
  cudaDeviceProp properties{};
  bench::check(cudaGetDeviceProperties(&properties, 0));
  bench::check(cudaFree(nullptr));
  return properties.name;
}

bool run_by_name(const std::vector<std::string>& names) {
  std::printf("{\"gpu\": \"%s\"}\n", start_gpu().c_str());
  LineReporter reporter;
  for (const std::string& name : names) {
    if (benchmark::RunSpecifiedBenchmarks(&reporter, "^" + name + "(/|$)") == 0) return false;
  }
  return true;
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (argc > 1 && argv[1][0] != '-') {
    return run_by_name({argv + 1, argv + argc}) ? EXIT_SUCCESS : EXIT_FAILURE;
  }
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return EXIT_FAILURE;
  benchmark::AddCustomContext("gpu", start_gpu());
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
