#include "cli/process/library_path.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <filesystem>
#include <stdexcept>

namespace poolshim::cli {

std::string program_path() { return std::filesystem::read_symlink("/proc/self/exe"); }

std::string library_path() {
  const std::filesystem::path bin = std::filesystem::path(program_path()).parent_path();
  const auto in = [&](const char* folder) -> std::string {
    return (bin / folder / library_name).lexically_normal();
  };
  constexpr const char* multiarch = "../lib/" POOLSHIM_MULTIARCH;
  constexpr const char* wheel = "../libexec/poolshim";
  for (const char* folder : {POOLSHIM_BIN_TO_LIB, "../lib", "../lib64", multiarch, wheel}) {
    if (access(in(folder).c_str(), R_OK) == 0) return in(folder);
  }
  throw std::runtime_error(
      fmt::format("cannot read {}; keep bin/ and lib/ together, and link to this program instead "
                  "of copying it",
                  in(POOLSHIM_BIN_TO_LIB)));
}

}  // namespace poolshim::cli
