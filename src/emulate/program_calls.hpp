// The side of emulation that faces the program. Below the substitutes, the program's calls cannot
// be told from theirs, and a failure would be retried away. So the shim's forwarders and lookups
// come through here on their way to the top table. Hold no lock.
#pragma once

#include <optional>
#include <string_view>
#include <tuple>

#include "config/options.hpp"
#include "driver/driver.hpp"
#include "log/call_name.hpp"
#include "log/log.hpp"

namespace poolshim::emulate {

// For every lookup of a driver function, hooked or not.
void note_lookup() noexcept;

// For a lookup, already noted, that finds nothing.
void note_not_found(std::string_view call) noexcept;

namespace detail {

// Constant once a table is published.
[[gnu::visibility("hidden")]] extern constinit bool failures_armed;

[[gnu::cold]] CUresult call_missing(std::string_view call);
CUresult read_attribute(const Driver& top, int* value, CUdevice_attribute which, CUdevice device);
CUresult read_version(const Driver& top, int* version);

// Counts the call, and logs it if it is to fail.
bool is_due_to_fail(const Driver& top, Failures::Kind kind, log::Call call);

template <auto Left, auto Right>
inline constexpr bool is_same_slot = false;
template <auto Slot>
inline constexpr bool is_same_slot<Slot, Slot> = true;

template <auto Slot, auto... Slots>
inline constexpr bool is_one_of = (is_same_slot<Slot, Slots> || ...);

template <auto Slot>
constexpr std::optional<Failures::Kind> kind_of() {
  if (is_one_of<Slot, &Driver::mem_alloc_async, &Driver::mem_alloc_from_pool_async>) {
    return Failures::Kind::async;
  }
  if (is_one_of<Slot, &Driver::mem_alloc, &Driver::mem_alloc_pitch, &Driver::mem_alloc_managed>) {
    return Failures::Kind::malloc;
  }
  if (is_one_of<Slot, &Driver::mem_alloc_host, &Driver::mem_host_alloc,
                &Driver::mem_host_register>) {
    return Failures::Kind::pinned;
  }
  return std::nullopt;
}

// `pointer` is where the result goes, or the memory to register.
template <auto Slot, typename Pointer, typename... Rest>
[[gnu::cold, gnu::noinline]] bool inject_failure(const Driver& top, Pointer pointer, Rest... rest) {
  const std::tuple<Rest...> arguments(rest...);
  log::Call call{.name = log::call_name<Slot>, .result = CUDA_ERROR_OUT_OF_MEMORY};
  if constexpr (is_same_slot<Slot, &Driver::mem_alloc_pitch>) {
    call.bytes = std::get<1>(arguments) * std::get<2>(arguments);
  } else {
    call.bytes = std::get<0>(arguments);
  }
  if constexpr (kind_of<Slot>() == Failures::Kind::async) {
    call.stream = reinterpret_cast<std::uintptr_t>(std::get<CUstream>(arguments));
  }
  if (pointer == nullptr || *call.bytes == 0) return false;
  if (!is_due_to_fail(top, *kind_of<Slot>(), call)) return false;
  if constexpr (!is_same_slot<Slot, &Driver::mem_host_register>) *pointer = {};
  return true;
}

}  // namespace detail

template <auto Slot, typename... Arguments>
[[gnu::always_inline]] inline CUresult call_for_program(const Driver& top, Arguments... arguments) {
  if (top.*Slot == nullptr) return detail::call_missing(log::call_name<Slot>);
  if constexpr (detail::is_same_slot<Slot, &Driver::device_get_attribute>) {
    return detail::read_attribute(top, arguments...);
  } else if constexpr (detail::is_same_slot<Slot, &Driver::driver_get_version>) {
    return detail::read_version(top, arguments...);
  } else {
    if constexpr (detail::kind_of<Slot>().has_value()) {
      if (detail::failures_armed && detail::inject_failure<Slot>(top, arguments...)) {
        return CUDA_ERROR_OUT_OF_MEMORY;
      }
    }
    return (top.*Slot)(arguments...);
  }
}

}  // namespace poolshim::emulate
