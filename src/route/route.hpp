// The layer that chooses, per device and kind of memory, between the driver and a substitute.
#pragma once

#include "config/options.hpp"
#include "driver/driver.hpp"

namespace poolshim::route {

// Returns `below` with the substitutes in front of it. Called once; makes no CUDA call.
Driver substitute(const Driver& below, const Options& options);

}  // namespace poolshim::route
