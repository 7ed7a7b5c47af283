// The POOLSHIM_* variables, parsed, with the mode's defaults applied.
#pragma once

#include <cstddef>
#include <string>

namespace poolshim {

enum class Mode { compat, fast, observe, off };
enum class AsyncChoice { automatic, pool, sync, native };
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

struct Options {
  Mode mode = Mode::compat;
  AsyncChoice async = AsyncChoice::automatic;
  Amount retain;
  bool advertise = true;
};

}  // namespace poolshim
