// The layer that chooses, per device and kind of memory, between the driver and a substitute.
#pragma once

#include "config/options.hpp"
#include "driver/driver.hpp"

namespace poolshim::route {

// Returns `lower` with the substitutes in front of it. Called once, with options that are never
// destroyed. Makes no CUDA call.
Driver substitute(const Driver& lower, const Options& options);

}  // namespace poolshim::route
