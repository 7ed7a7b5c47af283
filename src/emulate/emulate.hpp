// The layer that makes the real driver look like a less capable one.
#pragma once

#include "config/options.hpp"
#include "driver/driver.hpp"

namespace poolshim::emulate {

// Returns `real` as `options.emulation` has it, and arms program_calls.hpp. Null slots stay null.
// A call that the profile refuses logs a warning, so make it with no lock held. One that a limit
// refuses is safe under any lock.
//
// Makes no CUDA call. A process has one such layer: calling this again redirects the first table.
Driver imitate(const Driver& real, const Options& options);

}  // namespace poolshim::emulate
