// The environment that a child will get.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "config/options.hpp"

namespace poolshim::cli {

class Environment {
 public:
  static Environment inherited();

  [[nodiscard]] std::string_view get(std::string_view name) const;
  void set(std::string_view name, std::string_view value);
  void unset(std::string_view name);

  // Last in LD_PRELOAD, since a sanitizer's runtime must stay first, and instead of any other copy.
  void preload(std::string_view library);

  // Replaces the user's choice of log. `path` ends in .jsonl, which sets the format.
  void log_to(std::string_view path);

  // Without the shim and its options.
  [[nodiscard]] Environment bare() const;

  // In `observe` mode, and without the variables that would override it.
  [[nodiscard]] Environment without_repair() const;

  // What the library would read. Throws its messages if it would refuse a value.
  Options options() const;

  // Has the shape of `environ`, and is valid until the next change.
  [[nodiscard]] std::vector<const char*> pointers() const;

 private:
  void drop_shim();

  std::vector<std::string> entries_;
};

}  // namespace poolshim::cli
