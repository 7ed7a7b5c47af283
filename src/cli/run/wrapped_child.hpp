// A child that shares our terminal and process group, and for which we stand in towards whoever
// sends signals or watches the job.
#pragma once

#include <functional>

#include "cli/process/signals.hpp"
#include "cli/process/spawn.hpp"

namespace poolshim::cli {

class WrappedChild {
 public:
  // From here on, signals are kept for the child.
  WrappedChild();
  // Drops those that came too late for it, so that they cannot change the exit status.
  ~WrappedChild();

  void start(const Command& command, const Environment& environment);

  // Calls `meanwhile` many times a second. Returns the status from waitpid.
  int wait(const std::function<void()>& meanwhile);

 private:
  [[nodiscard]] bool is_for_child(const signalfd_siginfo& signal) const;

  Signals signals_;
  pid_t pid_ = 0;
};

}  // namespace poolshim::cli
