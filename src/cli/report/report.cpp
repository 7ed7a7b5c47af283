#include "cli/report/report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "cli/report/contents.hpp"
#include "cli/report/merger.hpp"
#include "cli/report/output_file.hpp"
#include "cli/report/page.hpp"
#include "cli/report/paths.hpp"
#include "cli/report/readable.hpp"
#include "cli/report/terminal.hpp"

namespace poolshim::cli {
namespace {

constexpr int status_failed = 1;
constexpr int status_bad_request = 2;

void complain(std::string_view message) {
  std::fputs(fmt::format("poolshim: {}\n", message).c_str(), stderr);
}

// The length of the folder that all the paths start with.
std::size_t shared_folder_length(const std::vector<std::string>& paths) {
  std::string_view shared = paths.front();
  for (const std::string& path : paths) {
    while (!path.starts_with(shared)) shared.remove_suffix(1);
  }
  return shared.rfind('/') + 1;
}

// One bad log among a job's hundreds does not hide the rest. Returns whether all were read.
bool read_logs(LogMerger& merger, const std::vector<std::string>& logs) {
  const std::size_t folder = shared_folder_length(logs);
  bool all_read = true;
  for (const std::string& log : logs) {
    const LogOutcome& outcome = merger.read(log, logs.size() == 1 ? "" : log.substr(folder));
    if (outcome.error.empty()) continue;
    complain(fmt::format("cannot read {}: {}", outcome.path, outcome.error));
    all_read = false;
  }
  return all_read;
}

// An empty log is fine, but text without a single event is likely the wrong file.
bool complain_of_other_text(const Findings& findings) {
  bool found = false;
  for (const LogOutcome& log : findings.logs) {
    if (log.skipped_lines == 0 || !log.error.empty()) continue;
    complain(fmt::format("{} holds no poolshim event ({} skipped); is it POOLSHIM_LOG's file?",
                         log.path, readable::count(log.skipped_lines, "line", "lines")));
    found = true;
  }
  return found;
}

void write_whole(const std::string& path, std::string_view text) {
  OutputFile file(path);
  file.write(text);
  file.close();
}

int make_report(const ReportRequest& request) {
  const std::vector<std::string> logs = find_logs(request.logs);
  check_outputs(request, logs);

  LogMerger merger(request);
  const bool all_read = read_logs(merger, logs);
  const Findings& findings = merger.findings();
  if (findings.events == 0 && (complain_of_other_text(findings) || !all_read)) return status_failed;

  // Files come first, so that `| head` cannot cut them short.
  const ReportContents contents = contents_of(findings);
  merger.close_outputs();
  if (!request.html.empty()) write_whole(request.html, report_page(findings, contents));
  if (writes_to_standard_output(request)) {
    std::fputs(report_text(contents).c_str(), stderr);
  } else {
    write_whole("-", report_text(contents));
  }
  const bool wants_calls = !(request.html + request.trace + request.rmm_csv).empty();
  if (wants_calls && findings.processes_with_calls == 0) {
    complain(
        "the logs hold no calls, so the outputs show no allocations; run the program with "
        "POOLSHIM_LOG_LEVEL=call");
  }
  return all_read ? 0 : status_failed;
}

}  // namespace

int report(const ReportRequest& request) {
  try {
    return make_report(request);
  } catch (const BadRequest& error) {
    complain(error.what());
    return status_bad_request;
  } catch (const std::exception& error) {
    complain(readable::text(error.what()));
    return status_failed;
  }
}

}  // namespace poolshim::cli
