// The log: one event a line. Every function is thread-safe, never throws and makes no CUDA call.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "config/options.hpp"

namespace poolshim::log {

enum class Feature { async, host_pool, pinned, malloc, copy };

// The device of an event that concerns the host.
inline constexpr int no_device = -1;

struct Usage {
  int device = no_device;
  Feature feature = Feature::async;
  std::uint64_t calls = 0;
  std::uint64_t hits = 0;  // Allocations served without asking the driver for memory.
  std::uint64_t peak_used = 0;
  std::uint64_t peak_reserved = 0;
  std::uint64_t live = 0;
};

void open(const Options& options) noexcept;

// Written once per device and feature, and again when the choice changes.
void decision(int device, std::string_view device_name, Feature feature, std::string_view choice,
              std::string_view reason) noexcept;

// `call` may be empty. A warning with the same call and `kind` as an earlier one is only counted;
// `kind` defaults to the message. Finding the calling library takes the dynamic loader's lock, so
// hold no lock of your own.
void warning(std::string_view call, std::string_view message, std::string_view kind = {}) noexcept;

// `source` is called once, at exit, for the summary. It must make no CUDA call.
void add_summary_source(std::vector<Usage> (*source)()) noexcept;

}  // namespace poolshim::log
