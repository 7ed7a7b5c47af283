// A finished matrix, and the forms in which it is shown.
#pragma once

#include <string>
#include <vector>

#include "cli/matrix/cell.hpp"

namespace poolshim::cli {

struct Results {
  // The values are the exit statuses.
  enum class Verdict { passed = 0, failed = 1, no_cuda = 3 };

  Command command;
  std::vector<Cell> cells;  // The bare run is first.

  [[nodiscard]] Verdict verdict() const {
    Verdict verdict = Verdict::passed;
    for (const Cell& cell : cells) {
      if (cell.fails()) return Verdict::failed;
      if (cell.proves_nothing()) verdict = Verdict::no_cuda;
    }
    return verdict;
  }
};

std::string as_table(const Results& results);
std::string as_json(const Results& results);
std::string as_junit(const Results& results);

}  // namespace poolshim::cli
