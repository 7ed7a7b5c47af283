// Streams device allocations in the format of RMM's logging_resource_adaptor.
#pragma once

#include <chrono>
#include <string>

#include "cli/report/output_file.hpp"
#include "cli/report/process.hpp"

namespace poolshim::cli {

class RmmWriter {
 public:
  explicit RmmWriter(const std::string& path);

  void add(const LoggedProcess& process, std::chrono::microseconds time, const event::Call& call,
           const BlockChange& change);
  void close() { file_.close(); }

 private:
  OutputFile file_;
};

}  // namespace poolshim::cli
