// The report as plain text.
#pragma once

#include <string>

#include "cli/report/contents.hpp"

namespace poolshim::cli {

std::string report_text(const ReportContents& contents);

}  // namespace poolshim::cli
