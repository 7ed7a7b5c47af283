// The report as one HTML page that has no script and loads nothing.
#pragma once

#include <string>

#include "cli/report/contents.hpp"
#include "cli/report/findings.hpp"

namespace poolshim::cli {

std::string report_page(const Findings& findings, const ReportContents& contents);

}  // namespace poolshim::cli
