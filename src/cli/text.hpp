// Messages, and other programs' output made fit to show.
#pragma once

#include <string>
#include <string_view>

namespace poolshim::cli {

// Any bytes as lines of valid UTF-8 that neither a terminal nor XML acts on.
std::string inert_lines(std::string_view output);

// The last few of those lines, each marked as a quotation.
std::string quoted_tail(std::string_view output);

// Writes one line to stderr, after the program's name. A closed stderr is not an error.
void say(std::string_view message);

// Replaces the file's contents, or throws. `-` is standard output.
void save(const std::string& path, std::string_view text);

}  // namespace poolshim::cli
