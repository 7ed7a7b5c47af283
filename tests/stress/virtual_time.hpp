// Time that passes only when a thread sleeps, which makes waiting both instant and repeatable.
//
// The program defines `nanosleep`, `usleep` and `clock_gettime`, and so the shim's polling and the
// simulator's waits end up here. Each sleep opens the oldest gate, as another thread of a real
// program would sooner or later.
#pragma once

#include <chrono>

#include "gates.hpp"

namespace stress {

// Puts this thread on virtual time for a scope.
class VirtualTime {
 public:
  explicit VirtualTime(Gates& gates);
  VirtualTime(const VirtualTime&) = delete;
  VirtualTime& operator=(const VirtualTime&) = delete;
  ~VirtualTime();

  // How long this thread has slept.
  static std::chrono::milliseconds now();
};

}  // namespace stress
