// A file that the report writes.
#pragma once

#include <cstdio>
#include <memory>
#include <string>
#include <string_view>

namespace poolshim::cli {

// Every member throws std::system_error, naming the file.
class OutputFile {
 public:
  // `-` is standard output.
  explicit OutputFile(const std::string& path);

  void write(std::string_view text);
  void close();

 private:
  [[noreturn]] void fail() const;

  std::string path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
};

}  // namespace poolshim::cli
