// Bytes in use over time, in bounded memory. Steps widen as the log goes on, and each keeps its
// extremes, so no spike is lost.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <vector>

namespace poolshim::cli {

class Timeline {
 public:
  struct Step {
    std::chrono::microseconds start;
    std::uint64_t lowest, highest, last;
  };

  // Steps stay in order even if the clock goes back.
  void add(std::chrono::microseconds time, std::uint64_t bytes) {
    append({std::max(time, steps_.empty() ? decltype(time){} : steps_.back().start), bytes, bytes,
            bytes});
    while (steps_.size() >= most_steps) widen();
  }

  const std::vector<Step>& steps() const { return steps_; }

 private:
  static constexpr std::size_t most_steps = 512;

  void append(const Step& step) {
    if (steps_.empty() || steps_.back().start / width_ != step.start / width_) {
      steps_.push_back(step);
      return;
    }
    Step& open = steps_.back();
    open.lowest = std::min(open.lowest, step.lowest);
    open.highest = std::max(open.highest, step.highest);
    open.last = step.last;
  }

  void widen() {
    width_ *= 2;
    std::vector<Step> narrow;
    narrow.swap(steps_);
    for (const Step& step : narrow) append(step);
  }

  std::vector<Step> steps_;
  std::chrono::microseconds width_{1};
};

}  // namespace poolshim::cli
