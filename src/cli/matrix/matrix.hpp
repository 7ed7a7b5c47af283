// `poolshim matrix`: one command, bare and then on each emulated device without and with repair.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/process/supervisor.hpp"

namespace poolshim::cli {

struct MatrixRequest {
  Command command;
  std::vector<std::string> profiles;  // As given to each --profiles.
  std::string junit, json;            // Where to write each, if anywhere.
  std::optional<Seconds> timeout;
  bool require_fallback = true;
  bool require_repair = true;
  bool fail_on_leak = false;
};

// Returns the exit status. After a signal, writes what it has and then dies by that signal.
int matrix(const MatrixRequest& request, const Environment& environment);

}  // namespace poolshim::cli
