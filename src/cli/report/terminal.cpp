#include "cli/report/terminal.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace poolshim::cli {
namespace {

constexpr std::size_t most_printed_rows = 40;

std::string table_text(const ReportTable& table) {
  if (table.rows.empty()) return fmt::format("  {}\n", table.if_empty);

  const std::size_t shown = std::min(table.rows.size(), most_printed_rows);
  std::vector<Cells> lines(1);
  for (const ReportTable::Column& column : table.columns) lines[0].emplace_back(column.heading);
  for (std::size_t row = 0; row < shown; ++row) lines.push_back(table.rows[row]);

  std::vector<std::size_t> widths(table.columns.size());
  for (const Cells& line : lines) {
    for (std::size_t i = 0; i < line.size(); ++i) widths[i] = std::max(widths[i], line[i].size());
  }
  std::string text;
  for (const Cells& line : lines) {
    for (std::size_t i = 0; i < line.size(); ++i) {
      const std::string_view cell = line[i].empty() ? "-" : std::string_view(line[i]);
      text += table.columns[i].numeric ? fmt::format("  {:>{}}", cell, widths[i])
                                       : fmt::format("  {:<{}}", cell, widths[i]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  if (const std::uint64_t hidden = table.rows.size() - shown + table.left_out; hidden != 0) {
    text += fmt::format("  and {} more; --html shows up to {} rows\n", hidden, most_rows);
  }
  return text;
}

}  // namespace

std::string report_text(const ReportContents& contents) {
  std::string text = contents.headline + '\n';
  for (const std::string& note : contents.notes) text += fmt::format("Note: {}\n", note);
  for (const ReportTable& table : contents.tables) {
    text += fmt::format("\n{}\n{}", table.title, table_text(table));
  }
  return text;
}

}  // namespace poolshim::cli
