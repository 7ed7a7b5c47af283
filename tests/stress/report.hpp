// How a run fails: what went wrong, where, and the command that replays it.
#pragma once

#include <cuda.h>
#include <fmt/format.h>

#include <string>
#include <string_view>
#include <thread>

namespace stress {

// Also reports a crash from now on.
void set_replay_command(std::string command);

// Counts an operation, and names this thread's for the report.
void begin_operation(const char* name);

// `message` starts with the kind of fault, as the simulator's violations do.
[[noreturn]] void fail(std::string_view message);

template <class... Arguments>
void require(bool condition, fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  if (!condition) fail(fmt::format(format, std::forward<Arguments>(arguments)...));
}

void expect_result(CUresult result, CUresult expected, const char* call);
void expect_no_violation();

// Fails the run when no operation has begun for a minute.
std::jthread start_watchdog();

}  // namespace stress

#define EXPECT_RESULT(call, expected) ::stress::expect_result(call, expected, #call)
#define MUST(call) ::stress::expect_result(call, CUDA_SUCCESS, #call)
