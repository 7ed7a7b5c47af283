#include "cli/doctor/findings_text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "cli/report/readable.hpp"
#include "cli/text.hpp"

namespace poolshim::cli {
namespace {

std::string shown(const Json& text, std::string_view if_null = {}) {
  return readable::text(text.is_null() ? std::string(if_null) : text.get<std::string>());
}

std::string heading(const Json& findings) {
  std::vector<std::string> options;
  for (const auto& option : findings["options"].items()) {
    options.push_back(fmt::format("{}={}", option.key(), shown(option.value())));
  }
  if (options.empty()) options.emplace_back("the defaults");
  const Json& driver = findings["driver"];
  return fmt::format("poolshim {}\nlibrary: {}\noptions: {}\ndriver:  {}\n",
                     shown(findings["version"]), shown(findings["library"]),
                     fmt::join(options, " "),
                     driver.is_null() ? "none"
                                      : fmt::format("{}, for CUDA {}", shown(driver["path"]),
                                                    shown(driver["cuda_version"], "unknown")));
}

std::string device_text(const Json& device) {
  std::vector<std::string> capabilities;
  for (const auto& capability : device["capabilities"].items()) {
    capabilities.push_back(
        fmt::format("{} {}", capability.key(), capability.value() == true ? "yes" : "no"));
  }
  std::string text = fmt::format(
      "\ndevice {}: {}, compute capability {}, {}\n  {}\n", device["ordinal"].get<int>(),
      shown(device["name"]), shown(device["compute_capability"]),
      readable::size(device["memory"].get<std::uint64_t>()), fmt::join(capabilities, ", "));
  if (device.contains("error")) text += fmt::format("  FAILS: {}\n", shown(device["error"]));
  for (const auto& item : device["features"].items()) {
    const Json& feature = item.value();
    text += fmt::format("  {:9} -> {:8} {}\n", item.key(), shown(feature["choice"], "-"),
                        shown(feature["reason"], "poolshim made no decision"));
    if (!feature["error"].is_null()) {
      text += fmt::format("  {:12} FAILS: {}\n", "", shown(feature["error"]));
    }
  }
  return text;
}

}  // namespace

std::string findings_text(const Json& findings) {
  std::string text = heading(findings);
  for (const Json& device : findings["devices"]) text += device_text(device);
  if (!findings["warnings"].empty()) text += '\n';
  for (const Json& warning : findings["warnings"]) {
    text += fmt::format("warning: {}\n", shown(warning));
  }
  if (const Json& problem = findings["problem"]; !problem.is_null()) {
    text +=
        fmt::format("\nproblem: {}\n{}{}\n", shown(problem["message"]),
                    quoted_tail(problem["output"].get<std::string>()), shown(problem["advice"]));
  }
  return text;
}

}  // namespace poolshim::cli
