#include "cli/report/log_reader.hpp"

#include <fmt/format.h>

#include "cli/report/event_parser.hpp"

namespace poolshim::cli {

std::optional<Event> LogReader::next() {
  do {
    if (std::optional<Event> found = next_in_line()) return found;
  } while (next_line());
  if (!seen_event_) explain_lack_of_events();
  return std::nullopt;
}

bool LogReader::next_line() {
  if (line_is_skipped_) ++skipped_lines_;
  const std::optional<std::string_view> line = lines_.next();
  rest_of_line_ = line.value_or("");
  line_has_event_ = false;
  line_is_skipped_ = rest_of_line_.find_first_not_of(" \t\r") != std::string_view::npos;
  if (!seen_event_ && rest_of_line_.find("poolshim: ") != std::string_view::npos) {
    seen_text_event_ = true;
  }
  return line.has_value();
}

// An event may start at any brace: after a launcher's prefix, a progress bar or a damaged event.
std::optional<Event> LogReader::next_in_line() {
  for (std::size_t brace; (brace = rest_of_line_.find('{')) != std::string_view::npos;) {
    ParsedObject object = parse_event(rest_of_line_.substr(brace));
    rest_of_line_.remove_prefix(brace + 1);
    if (object.schema > known_schema) {
      newer_schema_ = object.schema;
      // Another program's JSON may have a `schema` too, but hardly all of our fields.
      if (object.event) refuse_schema();
    } else if (object.event) {
      if (!line_has_event_) line_is_skipped_ = false;
      seen_event_ = line_has_event_ = true;
      return std::move(object.event);
    } else if (object.schema == known_schema) {
      line_is_skipped_ = line_has_event_ = true;
    }
  }
  return std::nullopt;
}

void LogReader::explain_lack_of_events() const {
  if (newer_schema_ != 0) refuse_schema();
  if (seen_text_event_) {
    throw LogError(
        "it is a text log; run the program again with POOLSHIM_LOG_FORMAT=jsonl, or log to a path "
        "that ends in .jsonl");
  }
}

void LogReader::refuse_schema() const {
  throw LogError(fmt::format("it has schema {}, and this poolshim reads schema {}; use a newer one",
                             newer_schema_, known_schema));
}

}  // namespace poolshim::cli
