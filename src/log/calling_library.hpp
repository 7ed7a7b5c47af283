// Finds out on whose behalf a driver call is being made.
#pragma once

#include <string>

namespace poolshim::log {

// The file name of the innermost caller that is not this library, the driver or the shared
// runtime; empty if there is none. Takes the dynamic loader's lock.
std::string calling_library();

}  // namespace poolshim::log
