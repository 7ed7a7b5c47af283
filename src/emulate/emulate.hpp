// The layer that makes the real driver look like a less capable one.
#pragma once

#include "config/options.hpp"
#include "driver/driver.hpp"

namespace poolshim::emulate {

// Returns `real` without what `options.profile` lacks: those attributes read 0, and those calls
// return CUDA_ERROR_NOT_SUPPORTED and log a warning, so make them with no lock held. With no
// profile it returns `real`. Null slots stay null.
//
// Makes no CUDA call. A process has one such layer: calling this again redirects the first table.
Driver imitate(const Driver& real, const Options& options);

}  // namespace poolshim::emulate
