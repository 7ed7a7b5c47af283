// POOLSHIM_FAIL: which of the program's allocations report out of memory.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include "emulate/parts.hpp"
#include "emulate/program_calls.hpp"

namespace poolshim::emulate {

constinit bool detail::failures_armed = false;

namespace {

constinit const Failures* failures = nullptr;
constinit std::array<std::atomic<std::uint64_t>, 3> calls_of_kind{};

// The step of the SplitMix64 generator.
std::uint64_t mix(std::uint64_t value) {
  value += 0x9e3779b97f4a7c15;
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

// In [0, 100). With no generator state, calls of one kind cannot move another kind's failures.
double draw(Failures::Kind kind, std::uint64_t nth) {
  const std::uint64_t bits = mix(mix(mix(failures->seed) + static_cast<std::uint64_t>(kind)) + nth);
  return static_cast<double>(bits >> 32) * 0x1p-32 * 100;
}

}  // namespace

void arm_failures(const Failures& wanted) {
  failures = new Failures(wanted);  // Never destroyed, as static destructors allocate too.
  detail::failures_armed = true;
}

bool detail::is_due_to_fail(const Driver& top, Failures::Kind kind, log::Call call) {
  const std::uint64_t nth = ++calls_of_kind.at(static_cast<std::size_t>(kind));
  const auto hits = [&](const Failures::Rule& rule) {
    return rule.kind == kind && (rule.nth == nth || draw(kind, nth) < rule.percent);
  };
  if (std::none_of(failures->rules.begin(), failures->rules.end(), hits)) return false;

  log::emulated(log::Obstacle::injected, call.name);
  log::warning(call.name, "out of memory (2): POOLSHIM_FAIL asks for it");
  // The call never reaches the layer that logs the others.
  CUdevice device = 0;
  if (top.ctx_get_device != nullptr && top.ctx_get_device(&device) == CUDA_SUCCESS) {
    call.device = device;
  }
  log::call(call);
  return true;
}

}  // namespace poolshim::emulate
