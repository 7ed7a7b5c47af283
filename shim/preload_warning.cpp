#include "log/preload_warning.hpp"

#include "log/log.hpp"

void poolshim_preload_warning(const char* call, const char* message) noexcept {
  poolshim::log::warning(call, message);
}
