#include "cli/matrix/cell.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>
#include <tuple>

#include "cli/report/log_reader.hpp"
#include "cli/report/readable.hpp"

namespace poolshim::cli {

// The runtime looks up every entry point as it starts, so one that is absent says less about the
// program than a call that failed.
const event::Emulated* Evidence::first_refused() const {
  const event::Emulated* absent = nullptr;
  for (const event::Emulated& each : met) {
    if (each.kind != "masked" && each.kind != "absent") return &each;
    if (each.kind == "absent" && absent == nullptr) absent = &each;
  }
  return absent;
}

Evidence read_evidence(const std::string& log) {
  Evidence evidence;
  // The library creates the file at the first use of CUDA, so even a crash leaves this much.
  evidence.saw_cuda = access(log.c_str(), F_OK) == 0;
  if (!evidence.saw_cuda) return evidence;

  std::set<std::tuple<std::string, std::string, std::optional<int>>> seen;
  LogReader reader(log);
  while (const std::optional<Event> next = reader.next()) {
    if (const auto* summary = std::get_if<event::Summary>(&next->body)) {
      evidence.leaked_bytes += summary->live;
    } else if (const auto* met = std::get_if<event::Emulated>(&next->body)) {
      if (seen.emplace(met->kind, met->call, met->attribute).second) evidence.met.push_back(*met);
    }
  }
  return evidence;
}

std::string Cell::name() const {
  return fmt::format("{}{}{}", profile, profile.empty() ? "" : " ", name_of(run));
}

std::string Cell::result() const {
  switch (outcome) {
    case Outcome::failed: return fmt::format("failed ({})", describe_status(finished.status));
    case Outcome::leaked: return fmt::format("leaked {}", readable::size(evidence.leaked_bytes));
    case Outcome::timed_out: return "timed out";
    default: return std::string(name_of(outcome));
  }
}

std::string Cell::encounter() const {
  if (run == Run::bare || outcome == Outcome::skipped) return {};
  if (!evidence.saw_cuda) return "no CUDA call";
  if (const event::Emulated* refused = evidence.first_refused()) {
    return fmt::format("{}: {}{}{}", refused->kind, refused->call,
                       refused->library.empty() ? "" : " from ", refused->library);
  }
  if (evidence.met.empty()) return "nothing";

  constexpr std::size_t most_shown = 4;
  std::vector<int> attributes;
  for (const event::Emulated& each : evidence.met) {
    if (each.attribute) attributes.push_back(*each.attribute);
  }
  if (attributes.empty()) return fmt::format("masked: {}", evidence.met.front().call);
  if (attributes.size() > most_shown)
    return fmt::format("masked: {} attributes", attributes.size());
  return fmt::format("masked: attribute {}", fmt::join(attributes, ", "));
}

std::string_view name_of(Cell::Run run) {
  constexpr std::array names{"bare", "fallback", "repair"};
  return names.at(static_cast<std::size_t>(run));
}

std::string_view name_of(Cell::Outcome outcome) {
  constexpr std::array names{"passed", "failed", "timed_out", "leaked", "interrupted", "skipped"};
  return names.at(static_cast<std::size_t>(outcome));
}

}  // namespace poolshim::cli
