// Reports that the program wanted an entry point which the profile has removed.
#include <algorithm>
#include <array>
#include <atomic>

#include "emulate/parts.hpp"
#include "emulate/program_calls.hpp"

namespace poolshim::emulate {
namespace {

// Lookups come before the table is published too, so the count publishes the names.
constinit std::array<std::string_view, 64> removed;
constinit std::atomic<std::size_t> removed_count = 0;

// The runtime looks up every name that it knows from one function, which says nothing of what the
// program will call. In CUDA 13.0 the first pool call is the 18th of 440.
constexpr std::size_t shortest_sweep = 8;

struct Run {
  const void* frame = nullptr;
  std::size_t lookups = 0;
};
constinit thread_local Run run;

bool was_removed(std::string_view call) {
  const auto end = removed.begin() + removed_count.load();
  return std::find(removed.begin(), end, call) != end;
}

}  // namespace

void remember_removal(std::string_view call) {
  if (was_removed(call)) return;
  removed.at(removed_count.load()) = call;
  ++removed_count;
}

[[gnu::noinline]] void note_lookup() noexcept {
  if (removed_count.load() == 0) return;  // The first use of a thread_local can allocate.
  const void* frame = __builtin_frame_address(0);
  run = {frame, run.frame == frame ? run.lookups + 1 : 1};
}

void note_not_found(std::string_view call) noexcept {
  if (was_removed(call) && run.lookups < shortest_sweep) log::emulated(log::Obstacle::absent, call);
}

CUresult detail::call_missing(std::string_view call) {
  if (was_removed(call)) {
    log::emulated(log::Obstacle::absent, call);
    log::warning(call, "not supported (801): the emulated driver has no such entry point");
  }
  return CUDA_ERROR_NOT_SUPPORTED;
}

}  // namespace poolshim::emulate
