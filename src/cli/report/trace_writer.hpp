// Streams events in the JSON trace format that Perfetto and chrome://tracing open.
#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "cli/report/output_file.hpp"
#include "cli/report/process.hpp"

namespace poolshim::cli {

class TraceWriter {
 public:
  explicit TraceWriter(const std::string& path);

  void add(const LoggedProcess& process);
  void add(const LoggedProcess& process, const Event& logged);
  void add(const LoggedProcess& process, std::chrono::microseconds time, const BlockChange& change);
  void close();

 private:
  void write_event(std::string_view object);

  OutputFile file_;
  std::string_view separator_ = "\n";
};

}  // namespace poolshim::cli
