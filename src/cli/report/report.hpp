// `poolshim report`: merges logs, prints what they say, and converts them.
#pragma once

#include <string>
#include <vector>

namespace poolshim::cli {

struct ReportRequest {
  std::vector<std::string> logs;     // Files, folders, or `-` for standard input.
  std::string html, trace, rmm_csv;  // Where to write each, if anywhere.
};

// Returns the exit status: 1 if a log cannot be read or an output written, 2 for a bad request.
int report(const ReportRequest& request);

}  // namespace poolshim::cli
