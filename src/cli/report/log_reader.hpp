// Streams the events out of a JSONL log, in the file's order and in constant memory. Other output
// may lie between the events or share their lines, and the last line may be cut off.
//
//   LogReader reader(path);
//   while (const std::optional<Event> next = reader.next()) {
//     if (const auto* warning = std::get_if<event::Warning>(&next->body)) ...
//   }
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "cli/report/events.hpp"
#include "cli/report/line_reader.hpp"

namespace poolshim::cli {

class LogReader {
 public:
  // `-` is standard input. Throws LogError if the file cannot be opened.
  explicit LogReader(const std::string& path) : lines_(path) {}

  // Returns nothing at the end. Throws LogError for a read error, a newer schema, or a log that
  // turns out to be in the text format.
  std::optional<Event> next();

  // Lines so far that held a damaged event, or text but no event.
  std::uint64_t skipped_lines() const { return skipped_lines_; }

 private:
  bool next_line();
  std::optional<Event> next_in_line();
  void explain_lack_of_events() const;
  [[noreturn]] void refuse_schema() const;

  LineReader lines_;
  std::string_view rest_of_line_;
  bool line_has_event_ = false;
  bool line_is_skipped_ = false;
  bool seen_event_ = false;
  bool seen_text_event_ = false;
  std::uint64_t newer_schema_ = 0;
  std::uint64_t skipped_lines_ = 0;
};

}  // namespace poolshim::cli
