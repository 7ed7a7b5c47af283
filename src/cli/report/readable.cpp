#include "cli/report/readable.hpp"

#include <cuda.h>
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cli/report/events.hpp"

namespace poolshim::cli::readable {
namespace {

// The length of the control character that starts `utf8`, or 0. Those that reverse the direction of
// text count, as they would disguise the rest of the line.
std::size_t control_length(std::string_view utf8) {
  const auto starts_between = [utf8](std::string_view first, std::string_view last) {
    return utf8.substr(0, first.size()) >= first && utf8.substr(0, last.size()) <= last;
  };
  if (static_cast<unsigned char>(utf8[0]) < ' ' || utf8[0] == '\x7f') return 1;
  if (starts_between("\xc2\x80", "\xc2\x9f")) return 2;
  if (starts_between("\xe2\x80\xa8", "\xe2\x80\xae") ||
      starts_between("\xe2\x81\xa6", "\xe2\x81\xa9") ||
      starts_between("\xef\xbf\xbe", "\xef\xbf\xbf")) {
    return 3;
  }
  return 0;
}

}  // namespace

std::string text(std::string_view bytes) {
  using nlohmann::json;
  constexpr std::size_t longest = 1000;
  const std::string valid = json::parse(
      json(bytes.substr(0, longest)).dump(-1, ' ', false, json::error_handler_t::replace));
  std::string shown;
  std::size_t to_escape = 0;
  for (std::size_t at = 0; at < valid.size(); ++at) {
    if (to_escape == 0) to_escape = control_length(std::string_view(valid).substr(at));
    if (to_escape == 0) {
      shown += valid[at];
    } else {
      shown += fmt::format("\\x{:02x}", static_cast<unsigned char>(valid[at]));
      --to_escape;
    }
  }
  return bytes.size() > longest ? shown + "..." : shown;
}

std::string size(std::uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  const char* prefix = "KMGTPE";
  double value = static_cast<double>(bytes) / 1024;
  for (; value >= 1024; value /= 1024) ++prefix;
  return fmt::format("{:.{}g} {}iB", value, value < 999.5 ? 3 : 4, *prefix);
}

std::string duration(std::chrono::duration<double> span) {
  const double seconds = span.count();
  if (seconds > 0 && seconds < 0.9995) return fmt::format("{:.3g} ms", seconds * 1000);
  if (seconds < 600) return fmt::format("{:.3g} s", seconds);
  if (seconds < 10 * 3600) return fmt::format("{:.3g} min", seconds / 60);
  return fmt::format("{:.1f} h", seconds / 3600);
}

std::string place(int device) {
  if (device == event::host) return "host";
  return device < 0 ? "unknown device" : fmt::format("device {}", device);
}

// Logs are read where there is no driver to ask for names.
std::string result(int code) {
  switch (code) {
    case CUDA_ERROR_INVALID_VALUE: return fmt::format("{} (invalid value)", code);
    case CUDA_ERROR_OUT_OF_MEMORY: return fmt::format("{} (out of memory)", code);
    case CUDA_ERROR_NOT_INITIALIZED: return fmt::format("{} (not initialized)", code);
    case CUDA_ERROR_DEINITIALIZED: return fmt::format("{} (driver shutting down)", code);
    case CUDA_ERROR_INVALID_CONTEXT: return fmt::format("{} (invalid context)", code);
    case CUDA_ERROR_INVALID_HANDLE: return fmt::format("{} (invalid handle)", code);
    case CUDA_ERROR_ILLEGAL_ADDRESS: return fmt::format("{} (illegal address)", code);
    case CUDA_ERROR_NOT_SUPPORTED: return fmt::format("{} (not supported)", code);
    default: return fmt::format("{}", code);
  }
}

std::string count(std::uint64_t number, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", number, number == 1 ? one : many);
}

}  // namespace poolshim::cli::readable
