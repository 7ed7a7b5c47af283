// The few lines that `poolshim run` ends with, over all of the command's processes.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "cli/report/events.hpp"

namespace poolshim::cli {

class RunSummary {
 public:
  void add(const Event& event);

  // To stderr. `status` is from waitpid.
  void print(int status) const;

 private:
  struct Row {
    std::set<std::string> choices;
    event::Summary totals;
  };

  std::map<std::pair<int, std::string>, Row> rows_;  // By device and feature.
  std::set<std::string> warnings_;
  std::set<int> processes_;
  std::set<int> summarised_;
};

}  // namespace poolshim::cli
