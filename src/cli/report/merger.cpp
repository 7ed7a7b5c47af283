#include "cli/report/merger.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cli/report/log_reader.hpp"
#include "cli/report/readable.hpp"

namespace poolshim::cli {
namespace {

// Other threads go on logging between the summary and the end of the process.
constexpr std::chrono::seconds longest_exit{1};

LoggedProcess::DeviceFeature key_of(const event::Summary& summary) {
  return {summary.device, readable::text(summary.feature)};
}

// A container gives every run the same pid, and a log is appended to.
bool starts_another_run(const LoggedProcess& process, const Event& logged) {
  if (!process.exit_time) return false;
  if (const auto* summary = std::get_if<event::Summary>(&logged.body)) {
    return process.summaries.contains(key_of(*summary));
  }
  return std::holds_alternative<event::Decision>(logged.body) ||
         std::chrono::abs(logged.time - *process.exit_time) > longest_exit;
}

}  // namespace

const LogOutcome& LogMerger::read(const std::string& path, const std::string& label) {
  LogOutcome outcome{.path = path == "-" ? "standard input" : readable::text(path)};
  std::optional<LogReader> reader;
  try {
    reader.emplace(path);
    while (const std::optional<Event> logged = reader->next()) {
      open_outputs();
      ++outcome.events;
      retire_exited(logged->time);
      add(process_of(*logged, label), *logged);
    }
  } catch (const LogError& error) {
    outcome.error = error.what();
  }
  if (reader) outcome.skipped_lines = reader->skipped_lines();
  // The same pid in another log may be on another host.
  while (!running_.empty()) retire(running_.begin());
  exits_.clear();
  return findings_.logs.emplace_back(std::move(outcome));
}

// Not before the first event, so that a mistyped log leaves earlier outputs alone.
void LogMerger::open_outputs() {
  if (!trace_ && !request_.trace.empty()) trace_.emplace(request_.trace);
  if (!rmm_ && !request_.rmm_csv.empty()) rmm_.emplace(request_.rmm_csv);
}

void LogMerger::close_outputs() {
  open_outputs();
  if (trace_) trace_->close();
  if (rmm_) rmm_->close();
}

LoggedProcess& LogMerger::process_of(const Event& logged, const std::string& label) {
  if (const auto found = running_.find(logged.pid); found != running_.end()) {
    if (!starts_another_run(found->second, logged)) return found->second;
    retire(found);
  }
  LoggedProcess& process = running_.try_emplace(logged.pid, findings_.blocks).first->second;
  process.index = started_++;
  process.name = fmt::format("pid {}", logged.pid);
  if (!label.empty()) process.name += fmt::format(" ({})", readable::text(label));
  process.start = process.end = logged.time;
  if (trace_) trace_->add(process);
  return process;
}

// A test suite's log holds thousands of processes, but few at a time.
void LogMerger::retire_exited(std::chrono::microseconds now) {
  for (; !exits_.empty() && now - exits_.front().first > longest_exit; exits_.pop_front()) {
    const auto [time, pid] = exits_.front();
    const auto found = running_.find(pid);
    if (found != running_.end() && found->second.exit_time == time) retire(found);
  }
}

void LogMerger::retire(Processes::iterator process) {
  findings_.close(process->second);
  running_.erase(process);
}

void LogMerger::add(LoggedProcess& process, const Event& logged) {
  process.end = std::max(process.end, logged.time);
  findings_.add(process, logged);
  if (trace_) trace_->add(process, logged);
  if (const auto* call = std::get_if<event::Call>(&logged.body)) {
    add_call(process, *call);
  } else if (const auto* summary = std::get_if<event::Summary>(&logged.body)) {
    process.summaries.emplace(key_of(*summary), *summary);
    if (process.exit_time) return;
    process.exit_time = logged.time;
    exits_.emplace_back(logged.time, logged.pid);
  }
}

// Changes take the latest time so far, since a viewer that sorted a counter's values by their
// threads' own times could end on the wrong one.
void LogMerger::add_call(LoggedProcess& process, const event::Call& call) {
  process.has_calls = true;
  for (const BlockChange& change : process.ledger.apply(process.end - process.start, call)) {
    findings_.add(change);
    if (trace_) trace_->add(process, process.end, change);
    if (rmm_) rmm_->add(process, process.end, call, change);
  }
}

}  // namespace poolshim::cli
