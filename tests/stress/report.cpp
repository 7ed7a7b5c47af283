#include "report.hpp"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <mutex>
#include <utility>

#include "sim/sim.hpp"

namespace stress {
namespace {

std::string replay;
// Relaxed, so that counting does not order the threads for ThreadSanitizer.
std::atomic<std::uint64_t> operations_begun{0};
thread_local const char* current_operation = "none";

void report_crash(int signal) {
  [[maybe_unused]] const auto written = write(STDERR_FILENO, replay.data(), replay.size());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

void set_replay_command(std::string command) {
  replay = "stress: replay with: " + std::move(command) + "\n";
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  std::fputs(replay.c_str(), stderr);  // A sanitizer ends the process in its own way.
#else
  std::signal(SIGSEGV, report_crash);
#endif
  std::signal(SIGABRT, report_crash);
}

void begin_operation(const char* name) {
  current_operation = name;
  operations_begun.fetch_add(1, std::memory_order_relaxed);
}

void fail(std::string_view message) {
  static std::mutex first_to_fail;
  first_to_fail.lock();
  fmt::print(stderr, "stress: FAILED at operation {} ({}): {}\n{}", operations_begun.load(),
             current_operation, message, replay);
  _exit(EXIT_FAILURE);
}

void expect_result(CUresult result, CUresult expected, const char* call) {
  require(result == expected, "result: {} returned {}, not {}", call, static_cast<int>(result),
          static_cast<int>(expected));
}

void expect_no_violation() {
  if (sim::violation_count() == 0) return;
  for (const std::string& violation : sim::take_violations()) fail(violation);
}

std::jthread start_watchdog() {
  return std::jthread([](const std::stop_token& stop) {
    constexpr std::chrono::milliseconds tick{50};
    constexpr std::chrono::seconds patience{60};
    std::uint64_t seen = 0;
    for (std::chrono::milliseconds still{0}; !stop.stop_requested(); still += tick) {
      std::this_thread::sleep_for(tick);
      const std::uint64_t begun = operations_begun.load(std::memory_order_relaxed);
      if (std::exchange(seen, begun) != begun) still = {};
      require(still < patience, "hang: no operation has begun for {} s", patience.count());
    }
  });
}

}  // namespace stress
