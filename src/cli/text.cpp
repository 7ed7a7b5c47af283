#include "cli/text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <vector>

#include "cli/report/output_file.hpp"
#include "cli/report/readable.hpp"

namespace poolshim::cli {
namespace {

// A progress bar's carriage return ends a line too.
std::vector<std::string_view> lines_of(std::string_view output) {
  std::vector<std::string_view> lines;
  while (!output.empty()) {
    lines.push_back(output.substr(0, output.find_first_of("\r\n")));
    output.remove_prefix(lines.back().size());
    if (output.starts_with('\r')) output.remove_prefix(1);
    if (output.starts_with('\n')) output.remove_prefix(1);
  }
  return lines;
}

std::string inert_line(std::string_view line) {
  std::string spaced(line);
  std::replace(spaced.begin(), spaced.end(), '\t', ' ');
  return readable::text(spaced);
}

}  // namespace

std::string inert_lines(std::string_view output) {
  std::string text;
  for (const std::string_view line : lines_of(output)) text += inert_line(line) + '\n';
  return text;
}

std::string quoted_tail(std::string_view output) {
  constexpr std::size_t most_lines = 12;
  const std::vector<std::string_view> lines = lines_of(output);
  std::string text;
  for (std::size_t at = lines.size() - std::min(lines.size(), most_lines); at < lines.size();
       ++at) {
    text += fmt::format("  | {}\n", inert_line(lines[at]));
  }
  return text;
}

void say(std::string_view message) {
  std::fputs(fmt::format("poolshim: {}\n", readable::text(message)).c_str(), stderr);
}

void save(const std::string& path, std::string_view text) {
  OutputFile file(path);
  file.write(text);
  file.close();
}

}  // namespace poolshim::cli
