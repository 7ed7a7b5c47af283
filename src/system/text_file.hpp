// Reads the kernel's text files. It uses stdio, because iostreams run code at load.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string_view>

namespace poolshim {

// A file that cannot be opened has no lines.
class TextFile {
 public:
  explicit TextFile(const char* path) : file_(std::fopen(path, "rce")) {}
  TextFile(const TextFile&) = delete;
  TextFile& operator=(const TextFile&) = delete;
  ~TextFile() {
    if (file_ != nullptr) std::fclose(file_);
    std::free(buffer_);
  }

  // The view lasts until the next call.
  std::optional<std::string_view> next_line() {
    const ssize_t length = file_ != nullptr ? getline(&buffer_, &capacity_, file_) : -1;
    if (length <= 0) return std::nullopt;
    return std::string_view(buffer_, buffer_[length - 1] == '\n' ? length - 1 : length);
  }

 private:
  std::FILE* file_;
  char* buffer_ = nullptr;
  std::size_t capacity_ = 0;
};

// Removes the first field and its separator from `text`.
inline std::string_view take_field(std::string_view& text, char separator = ' ') {
  const std::string_view field = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(field.size() + 1, text.size()));
  return field;
}

// Zero for what is not a number, such as `max` or `-1`.
inline std::uint64_t number_in(std::string_view text, int base = 10) {
  std::uint64_t value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value, base);
  return value;
}

}  // namespace poolshim
