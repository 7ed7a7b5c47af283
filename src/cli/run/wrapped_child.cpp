#include "cli/run/wrapped_child.hpp"

#include <sys/wait.h>
#include <unistd.h>

namespace poolshim::cli {
namespace {

sigset_t all_signals() {
  sigset_t signals;
  sigfillset(&signals);
  return signals;
}

// Whether the kernel, in sending this to us, has sent it to the whole process group.
bool reaches_group(int signal) {
  switch (signal) {
    case SIGINT:
    case SIGQUIT:
    case SIGTSTP:
    case SIGTTIN:
    case SIGTTOU:
    case SIGWINCH: return true;
    case SIGHUP:
    case SIGCONT: return getsid(0) != getpid();  // A hang-up goes to the session's leader alone.
    default: return false;
  }
}

}  // namespace

WrappedChild::WrappedChild() : signals_(all_signals()) {}

WrappedChild::~WrappedChild() {
  while (signals_.take()) {
  }
}

void WrappedChild::start(const Command& command, const Environment& environment) {
  pid_ = spawn(command, environment, [&] { signals_.restore(); });
}

int WrappedChild::wait(const std::function<void()>& meanwhile) {
  constexpr int milliseconds = 50;
  for (bool asked_to_stop = false;; signals_.wait(milliseconds)) {
    while (const std::optional<signalfd_siginfo> signal = signals_.take()) {
      const auto number = static_cast<int>(signal->ssi_signo);
      if (number == SIGTSTP) asked_to_stop = true;
      if (is_for_child(*signal)) kill(pid_, number);
    }
    meanwhile();

    int status = 0;
    if (waitpid(pid_, &status, WNOHANG | WUNTRACED) != pid_) continue;
    if (!WIFSTOPPED(status)) return status;
    // The shell must see the job stop. But who stops the child alone will not continue us.
    if (WSTOPSIG(status) != SIGSTOP || asked_to_stop) suffer(WSTOPSIG(status));
    asked_to_stop = false;
  }
}

// A second Ctrl-C means more than the first to many programs, so none may arrive twice.
bool WrappedChild::is_for_child(const signalfd_siginfo& signal) const {
  const auto number = static_cast<int>(signal.ssi_signo);
  const auto sender = static_cast<pid_t>(signal.ssi_pid);
  if (number == SIGCHLD) return false;
  if (signal.ssi_code == SI_KERNEL) return !reaches_group(number);
  return sender != pid_ && sender != getpid();
}

}  // namespace poolshim::cli
