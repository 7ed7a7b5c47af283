// The race checker: for each byte, the last write and the reads since, unless the host saw them
// end.
#pragma once

#include "timeline.hpp"

namespace sim {

// Checks an access by the timeline's next operation against earlier ones, and remembers it.
void record_access(Timeline& timeline, const char* call, CUdeviceptr address, std::size_t bytes,
                   bool write);

void check_host_write(CUdeviceptr address, std::size_t bytes);

// Checks that every access to the range is ordered before `clock`.
void check_release(const Clock& clock, CUdeviceptr address, std::size_t bytes);

void forget_accesses(CUdeviceptr address, std::size_t bytes);

}  // namespace sim
