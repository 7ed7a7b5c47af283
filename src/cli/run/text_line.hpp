// Gives a parsed event back to the library's own formatter.
#pragma once

#include <string>

#include "cli/report/events.hpp"

namespace poolshim::cli {

// The line that the library would have written in the `text` format, newline included.
std::string text_line(const Event& event);

}  // namespace poolshim::cli
