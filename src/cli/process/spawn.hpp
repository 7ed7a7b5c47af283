// Starts a command as a shell would.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

#include "cli/process/environment.hpp"

namespace poolshim::cli {

using Command = std::vector<std::string>;

// Becomes the command. If that fails, says why and exits with 127 (not found) or 126.
[[noreturn]] void execute(const Command& command, const Environment& environment);

// Executes the command in a child, after `prepare`. The child is killed if this process dies.
pid_t spawn(const Command& command, const Environment& environment,
            const std::function<void()>& prepare);

// Puts a status from waitpid into words, such as "exit status 1".
std::string describe_status(int status);

}  // namespace poolshim::cli
