// Takes signals as events instead of interruptions. The command has one thread.
#pragma once

#include <sys/signalfd.h>

#include <csignal>
#include <optional>

namespace poolshim::cli {

class Signals {
 public:
  // Blocks `signals`, and SIGCHLD, until destruction.
  explicit Signals(sigset_t signals);
  Signals(const Signals&) = delete;
  Signals& operator=(const Signals&) = delete;
  ~Signals();

  // Returns when a signal is pending, `input` can be read, or the time is up.
  void wait(int milliseconds, int input = -1) const;

  [[nodiscard]] std::optional<signalfd_siginfo> take() const;

  // Puts back the mask and dispositions that this program was started with.
  void restore() const;

 private:
  sigset_t inherited_mask_{};
  sighandler_t inherited_on_child_;
  int descriptor_;
};

// Lets `signal` stop or end this process, even if it is blocked or ignored.
void suffer(int signal);

// For a parent to see the same death as ours did. Returns a shell's status for it where that is
// impossible, as it is for a container's first process.
int die_by(int signal);

}  // namespace poolshim::cli
