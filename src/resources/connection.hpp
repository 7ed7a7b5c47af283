// The table that the resources call: the preloaded shim's where there is one, so that the process
// has one set of pools and one log, and otherwise that of this library's private layers.
// Thread-safe.
#pragma once

#include "driver/driver.hpp"

namespace poolshim::resources {

// Loads and initialises the driver. A failure is not remembered.
CUresult connect();

// Valid once connect() has succeeded.
const Driver& table();

template <auto Slot, class... Arguments>
CUresult call(Arguments... arguments) {
  const auto function = table().*Slot;
  return function != nullptr ? function(arguments...) : CUDA_ERROR_NOT_SUPPORTED;
}

// These two may be called at any time.
const char* describe(CUresult code) noexcept;
void warn(const char* call, const char* message) noexcept;

}  // namespace poolshim::resources
