// What the resources throw when CUDA fails for any reason but lack of memory.
#pragma once

#include <new>
#include <stdexcept>
#include <string>

#include "poolshim/detail/abi.h"

namespace poolshim {

class cuda_error : public std::runtime_error {
 public:
  cuda_error(int code, const std::string& action)
      : std::runtime_error("poolshim: " + action + " failed with CUDA error " +
                           std::to_string(code) + ": " + poolshim_error_text(code)),
        code_(code) {}

  // A CUresult, or 35 (cudaErrorInsufficientDriver) if no driver is installed.
  [[nodiscard]] int code() const noexcept { return code_; }

 private:
  int code_;
};

namespace detail {

inline void throw_on_failure(int code, const char* action) {
  if (code == POOLSHIM_OUT_OF_MEMORY) throw std::bad_alloc();
  if (code != 0) throw cuda_error(code, action);
}

}  // namespace detail
}  // namespace poolshim
