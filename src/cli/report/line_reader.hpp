// The lines of a file or pipe, as UTF-8, in constant memory.
#pragma once

#include <iconv.h>

#include <cstdio>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace poolshim::cli {

// Says why a log cannot be read. The caller adds which log.
class LogError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class LineReader {
 public:
  // `-` is standard input. Throws LogError, as does `next`.
  explicit LineReader(const std::string& path);

  // Valid until the next call. Of a line of megabytes only the end is given, which is where an
  // event would be, since every event ends its line.
  std::optional<std::string_view> next();

 private:
  bool read_more();
  void choose_encoding();
  void convert();

  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  std::unique_ptr<void, int (*)(iconv_t)> from_utf16_{nullptr, iconv_close};
  bool at_start_ = true;
  std::string raw_;
  std::string text_;
  std::size_t line_start_ = 0;
};

}  // namespace poolshim::cli
