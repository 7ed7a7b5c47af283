// The POOLSHIM_* variables, parsed, with the mode's defaults applied.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "config/profiles.hpp"

namespace poolshim {

// The option table lists the names of these values in the same order.
enum class Mode { compat, fast, observe, off };
enum class AsyncChoice { automatic, pool, sync, native };
enum class PinnedChoice { cache, deferred, native };
enum class MallocChoice { native, cache };
enum class CopyChoice { repair, staged, native, always };
enum class VmmChoice { automatic, supply, native };
enum class LogLevel { off, warning, decision, call };
enum class LogFormat { text, jsonl };

// A size, or a percentage of some total.
struct Amount {
  std::size_t bytes = 0;
  double percent = 0;

  [[nodiscard]] std::size_t of(std::size_t total) const {
    return bytes + static_cast<std::size_t>(static_cast<double>(total) * percent / 100);
  }
};

// The value of POOLSHIM_EMULATE.
struct Emulation {
  const Profile* profile = nullptr;
  // Each replaces what the profile has.
  std::optional<Amount> memory;  // Of each device.
  std::optional<Amount> pinned;
  const Architecture* architecture = nullptr;
  std::optional<bool> impersonate;

  // `memory`, or else the card's.
  [[nodiscard]] std::optional<Amount> memory_limit() const {
    if (memory || profile == nullptr || profile->memory_gib == 0) return memory;
    return Amount{.bytes = profile->memory_gib << 30};
  }
};

// The value of POOLSHIM_FAIL.
struct Failures {
  enum class Kind { async, malloc, pinned };

  struct Rule {
    Kind kind = Kind::async;
    std::uint64_t nth = 0;  // From 1; 0 in a rule for a share.
    double percent = 0;
  };

  std::vector<Rule> rules;
  std::uint64_t seed = 1;
};

struct LogTarget {
  enum class Kind { none, standard_error, standard_output, syslog, descriptor, path };

  Kind kind = Kind::standard_error;
  int descriptor = -1;
  std::string path;  // With %p, %h, %r and %% still in it.
};

struct Options {
  Mode mode = Mode::compat;
  AsyncChoice async = AsyncChoice::automatic;
  bool async_is_set = false;  // By its variable, not by the mode.
  PinnedChoice pinned = PinnedChoice::cache;
  MallocChoice malloc = MallocChoice::native;
  CopyChoice copy = CopyChoice::repair;
  VmmChoice vmm = VmmChoice::automatic;
  Amount retain;
  Amount pinned_retain;
  std::optional<std::chrono::milliseconds> decay;  // None if idle memory is kept for good.
  bool advertise = true;
  bool advertise_is_set = false;  // It then outranks the table of callers.
  // compute-sanitizer watches the driver's allocations, and cannot see our blocks within them.
  bool under_sanitizer = false;
  bool check = false;
  bool stacks = false;
  Emulation emulation;
  Failures failures;
  LogTarget log;
  LogLevel log_level = LogLevel::warning;
  LogFormat log_format = LogFormat::text;
  std::vector<std::string> warnings;  // About unknown variables, for log::open to write.

  [[nodiscard]] bool records_stacks() const { return check || stacks; }
  [[nodiscard]] bool stages() const {
    return copy == CopyChoice::staged || copy == CopyChoice::always;
  }
};

// The options of the substitutes. Set once, before any of them runs.
inline constinit const Options* chosen_options = nullptr;
inline const Options& options() { return *chosen_options; }

}  // namespace poolshim
