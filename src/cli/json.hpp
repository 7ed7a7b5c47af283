// The JSON that the command writes.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace poolshim::cli {

using Json = nlohmann::ordered_json;

// Bytes that are not UTF-8 become U+FFFD. The result is ASCII, and so harmless on a terminal.
inline std::string dump(const Json& value, int indent = 2) {
  return value.dump(indent, ' ', true, Json::error_handler_t::replace) + '\n';
}

}  // namespace poolshim::cli
