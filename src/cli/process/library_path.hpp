// Where this program and its libpoolshim.so are.
#pragma once

#include <string>
#include <string_view>

namespace poolshim::cli {

inline constexpr std::string_view library_name = "libpoolshim.so";

// Both are absolute, and throw if there is no such file.
std::string program_path();
std::string library_path();

// The loader splits LD_PRELOAD at spaces and colons, expands `$`, and has no way to escape them.
inline bool fits_in_preload(std::string_view path) {
  return path.find_first_of(" :$") == std::string_view::npos;
}

}  // namespace poolshim::cli
