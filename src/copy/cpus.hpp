// How many CPUs this process may keep busy.
#pragma once

#include <cstddef>
#include <string>

namespace poolshim::copy {

// Those in the calling thread's affinity mask, which the threads that it starts inherit.
std::size_t cpus_in_affinity();

// The whole CPUs in the tightest quota of the process's cgroups (v1 and v2) and their ancestors, or
// SIZE_MAX. `root` goes before every path that is read.
std::size_t cpus_in_quota(const std::string& root = "");

}  // namespace poolshim::copy
