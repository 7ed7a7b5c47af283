#include "cli/report/findings.hpp"

#include <fmt/format.h>

#include <fmt/ranges.h>
#include <algorithm>
#include <bit>

#include "cli/report/readable.hpp"

namespace poolshim::cli {

void Findings::add(LoggedProcess& process, const Event& logged) {
  using readable::text;
  ++events;
  if (const auto* call = std::get_if<event::Call>(&logged.body)) {
    if (call->result == 0) return;
    count(failed_calls, process, {text(call->call), readable::result(call->result)});
  } else if (const auto* decision = std::get_if<event::Decision>(&logged.body)) {
    std::string place = readable::place(decision->device);
    if (!decision->device_name.empty()) place += fmt::format(" ({})", text(decision->device_name));
    count(decisions, process,
          {place, text(decision->feature), text(decision->choice), text(decision->reason)});
  } else if (const auto* warning = std::get_if<event::Warning>(&logged.body)) {
    count(warnings, process, {text(warning->call), text(warning->library), text(warning->message)},
          warning->count);
  } else if (const auto* met = std::get_if<event::Emulated>(&logged.body)) {
    std::string what = text(met->call);
    if (met->attribute) what += fmt::format(" (attribute {})", *met->attribute);
    count(emulated, process, {text(met->kind), what, text(met->library)});
  } else if (const auto* finding = std::get_if<event::Finding>(&logged.body)) {
    add_bug(process, *finding);
  } else if (const auto* held = std::get_if<event::Held>(&logged.body)) {
    add_held(process, *held);
  } else if (std::holds_alternative<event::Unknown>(logged.body)) {
    ++unknown_events;
  }
}

void Findings::add_bug(const LoggedProcess& process, const event::Finding& finding) {
  std::vector<std::string> places;
  for (std::size_t role = 0; role < finding.stacks.size(); ++role) {
    if (finding.stacks[role].empty()) continue;
    places.push_back(fmt::format("{}: {}", finding.roles[role],
                                 call_site(symbols_.frames_of(finding.stacks[role]))));
  }
  count(bugs, process,
        {readable::text(finding.kind), readable::text(finding.message + "; " + finding.advice),
         fmt::to_string(fmt::join(places, "; "))},
        finding.count);
}

Cells Findings::held_row(const LoggedProcess& process, const event::Held& held,
                         std::string_view note) {
  const std::string site = call_site(symbols_.frames_of(held.stack));
  return {process.name, readable::place(held.device), readable::size(held.bytes),
          fmt::to_string(held.blocks), note.empty() ? site : fmt::format("({}) {}", note, site)};
}

void Findings::add_held(LoggedProcess& process, const event::Held& held) {
  constexpr std::size_t most_in_shortage = 64;
  process.has_stacks = true;
  if (held.moment == "peak") {
    held_at_peak.offer(held.bytes, held_row(process, held, {}));
  } else if (held.moment == "exit") {
    const std::string_view framework = caching_framework(held.stack);
    held_at_exit.offer(
        held.bytes,
        held_row(process, held, framework.empty() ? "" : fmt::format("kept by {}", framework)));
    if (framework.empty()) process.never_freed[held.device] += held.bytes;
  } else {
    if (held.moment == "request") process.last_shortage.clear();
    if (process.last_shortage.size() < most_in_shortage) process.last_shortage.push_back(held);
  }
}

void Findings::add(const BlockChange& change) {
  if (change.action != BlockChange::Action::allocate) return;
  ++sizes[static_cast<int>(std::bit_width(change.bytes - 1))];
}

// `times` above 1 includes the process's first report of the row.
void Findings::count(Tally& tally, const LoggedProcess& process, Cells row, std::uint64_t times) {
  if (tally.rows.size() == most_rows && !tally.rows.contains(row)) {
    ++tally.events_left_out;
    return;
  }
  Tally::Count& total =
      tally.rows.try_emplace(std::move(row), Tally::Count{.order = tally.rows.size()})
          .first->second;
  const bool first = rows_of_process_[process.index].insert(&total).second;
  if (first) ++total.processes;
  total.times += first || times <= 1 ? times : times - 1;
}

void Findings::close(const LoggedProcess& process) {
  rows_of_process_.erase(process.index);
  ++processes;
  if (process.has_calls) ++processes_with_calls;
  if (process.has_calls || process.has_stacks) ++processes_with_all_blocks;
  if (!process.exit_time) ++processes_without_summary;
  add_totals(process);
  add_process_row(process);
  for (const event::Held& held : process.last_shortage) {
    const bool is_request = held.moment == "request";
    held_at_shortage.offer(is_request ? UINT64_MAX : held.bytes,
                           held_row(process, held, is_request ? "refused" : ""));
  }
  // What a process held when it was cut off is no leak.
  if (process.exit_time) add_leaks(process);
  for (const auto& [device, holding] : process.ledger.holdings()) {
    series.offer(holding.peak, {process.name, device, process.end - process.start, holding});
  }
}

void Findings::add_totals(const LoggedProcess& process) {
  for (const auto& [key, summary] : process.summaries) {
    if (summary.feature.empty() || (features.size() == most_rows && !features.contains(key))) {
      continue;
    }
    FeatureTotal& total = features[key];
    ++total.processes;
    total.calls += summary.calls;
    total.hits += summary.hits;
    total.peak_used = std::max(total.peak_used, summary.peak_used);
    total.peak_reserved = std::max(total.peak_reserved, summary.peak_reserved);
  }
}

// A summary knows only what poolshim served. The calls also show what the driver did, so they add
// the rest. The sums are over the process, as calls put a host pool's blocks on a device.
void Findings::add_leaks(const LoggedProcess& process) {
  for (const auto& [device, bytes] : process.never_freed) {
    leaked_bytes += bytes;
    leaks.offer(bytes, {process.name, readable::place(device), "all calls", readable::size(bytes)});
  }
  if (process.has_stacks) return;  // They know more, and can tell a framework's cache from a leak.

  std::uint64_t summarised = 0;
  for (const auto& [key, summary] : process.summaries) {
    if (summary.live == 0) continue;
    summarised += summary.live;
    leaks.offer(summary.live, {process.name, readable::place(key.first), key.second,
                               readable::size(summary.live)});
  }
  std::uint64_t called = 0;
  for (const auto& entry : process.ledger.holdings()) called += entry.second.bytes;
  leaked_bytes += std::max(summarised, called);
  if (called <= summarised) return;

  for (const auto& [device, holding] : process.ledger.holdings()) {
    if (holding.bytes == 0) continue;
    leaks.offer(holding.bytes,
                {process.name, readable::place(device),
                 fmt::format("all calls ({})", readable::count(holding.blocks, "block", "blocks")),
                 readable::size(holding.bytes)});
  }
}

void Findings::add_process_row(const LoggedProcess& process) {
  std::uint64_t device_peak = 0, host_peak = 0;
  const auto note_peak = [&](int device, std::uint64_t bytes) {
    std::uint64_t& peak = device == event::host ? host_peak : device_peak;
    peak = std::max(peak, bytes);
  };
  for (const auto& [key, summary] : process.summaries) {
    // Pinned memory is summarised under the device that it was pinned for.
    note_peak(summary.feature == "pinned" ? event::host : key.first, summary.peak_used);
  }
  for (const auto& [device, holding] : process.ledger.holdings()) note_peak(device, holding.peak);

  const auto if_known = [&](std::uint64_t bytes) {
    return bytes != 0 || process.has_calls ? readable::size(bytes) : "";
  };
  process_rows.offer(device_peak, {process.name, readable::duration(process.end - process.start),
                                   if_known(device_peak), if_known(host_peak),
                                   process.exit_time ? "exit" : "no summary"});
}

}  // namespace poolshim::cli
