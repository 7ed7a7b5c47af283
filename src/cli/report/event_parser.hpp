// Turns one JSON object into a typed event.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "cli/report/events.hpp"

namespace poolshim::cli {

inline constexpr std::uint64_t known_schema = 1;

struct ParsedObject {
  std::uint64_t schema = 0;    // Set even if the object is damaged further on.
  std::optional<Event> event;  // Set if the object is whole, and its fields are an event's.
};

// Reads the object at the start of `text`, and ignores what follows it.
ParsedObject parse_event(std::string_view text);

}  // namespace poolshim::cli
