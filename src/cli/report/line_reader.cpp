#include "cli/report/line_reader.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace poolshim::cli {
namespace {

constexpr std::size_t read_size = 64 << 10;
constexpr std::size_t longest_line = 1 << 20;

int leave_open(std::FILE*) { return 0; }

}  // namespace

LineReader::LineReader(const std::string& path) : file_(stdin, leave_open) {
  if (path == "-") return;
  std::FILE* file = std::fopen(path.c_str(), "re");
  if (file == nullptr) throw LogError(std::strerror(errno));
  file_ = {file, std::fclose};
}

std::optional<std::string_view> LineReader::next() {
  std::size_t end = text_.find('\n', line_start_);
  while (end == std::string::npos) {
    const std::size_t kept = std::min(text_.size() - line_start_, longest_line);
    text_.erase(0, text_.size() - kept);
    line_start_ = 0;
    if (!read_more()) {
      if (text_.empty()) return std::nullopt;
      text_ += '\n';
    }
    end = text_.find('\n', kept);
  }
  const std::string_view line(text_.data() + line_start_, end - line_start_);
  line_start_ = end + 1;
  return line;
}

bool LineReader::read_more() {
  if (std::feof(file_.get())) return false;
  const std::size_t left_over = raw_.size();
  raw_.resize(left_over + read_size);
  raw_.resize(left_over + std::fread(raw_.data() + left_over, 1, read_size, file_.get()));
  if (std::ferror(file_.get())) throw LogError(std::strerror(errno));
  if (at_start_) choose_encoding();
  convert();
  return true;
}

// PowerShell's `>` writes UTF-16 with a byte order mark.
void LineReader::choose_encoding() {
  at_start_ = false;
  if (raw_.starts_with("\x1f\x8b")) {
    throw LogError("it is compressed; use: zcat FILE | poolshim report -");
  }
  if (raw_.starts_with("\xef\xbb\xbf")) raw_.erase(0, 3);
  if (!raw_.starts_with("\xff\xfe") && !raw_.starts_with("\xfe\xff")) return;
  const iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (converter == reinterpret_cast<iconv_t>(-1)) {
    throw LogError("it is UTF-16, which this system's iconv lacks; save it as UTF-8");
  }
  from_utf16_.reset(converter);
}

void LineReader::convert() {
  if (!from_utf16_) {
    text_ += raw_;
    raw_.clear();
    return;
  }
  char* in = raw_.data();
  std::size_t in_left = raw_.size();
  std::size_t out_left = 2 * in_left;
  text_.resize(text_.size() + out_left);
  char* out = text_.data() + text_.size() - out_left;
  while (iconv(from_utf16_.get(), &in, &in_left, &out, &out_left) == std::size_t(-1) &&
         errno == EILSEQ) {
    in += sizeof(char16_t);  // Half of a surrogate pair.
    in_left -= sizeof(char16_t);
  }
  text_.resize(text_.size() - out_left);
  raw_.erase(0, raw_.size() - in_left);
}

}  // namespace poolshim::cli
