#include "cli/process/spawn.hpp"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <system_error>

#include "cli/text.hpp"

namespace poolshim::cli {

void execute(const Command& command, const Environment& environment) {
  constexpr int not_executable = 126;
  constexpr int not_found = 127;
  std::vector<const char*> words;
  for (const std::string& word : command) words.push_back(word.c_str());
  words.push_back(nullptr);

  execvpe(words.front(), const_cast<char* const*>(words.data()),
          const_cast<char* const*>(environment.pointers().data()));
  const int error = errno;
  say(fmt::format("cannot run {}: {}", command.front(), std::strerror(error)));
  _exit(error == ENOENT ? not_found : not_executable);
}

pid_t spawn(const Command& command, const Environment& environment,
            const std::function<void()>& prepare) {
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot start a process");
  if (child > 0) return child;

  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) raise(SIGKILL);
  prepare();
  execute(command, environment);
}

std::string describe_status(int status) {
  if (WIFEXITED(status)) return fmt::format("exit status {}", WEXITSTATUS(status));
  return fmt::format("signal {}, {}", WTERMSIG(status), strsignal(WTERMSIG(status)));
}

}  // namespace poolshim::cli
