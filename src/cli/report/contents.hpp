// The words and tables of a report, which the terminal and the page both show.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "cli/report/findings.hpp"

namespace poolshim::cli {

struct ReportTable {
  struct Column {
    std::string_view heading;
    bool numeric = false;
  };

  std::string_view title;
  std::vector<Column> columns;
  std::vector<Cells> rows = {};
  std::uint64_t left_out = 0;
  std::string_view if_empty = {};  // Without it, an empty table is not shown.
};

struct ReportContents {
  std::string headline;
  std::vector<std::string> notes;  // What limits the trust that the figures deserve.
  std::vector<ReportTable> tables;
};

inline constexpr std::string_view no_calls_advice =
    "The logs hold no calls. Run the program with POOLSHIM_LOG_LEVEL=call to record them.";

ReportContents contents_of(const Findings& findings);

std::string hit_rate(std::uint64_t hits, std::uint64_t calls);

}  // namespace poolshim::cli
