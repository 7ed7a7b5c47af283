// The doctor's findings, for people.
#pragma once

#include <string>

#include "cli/json.hpp"

namespace poolshim::cli {

// `findings` is what `doctor --json` prints.
std::string findings_text(const Json& findings);

}  // namespace poolshim::cli
