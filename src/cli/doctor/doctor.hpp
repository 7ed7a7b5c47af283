// `poolshim doctor`: the driver, its devices, and what the library chooses on them.
#pragma once

#include "cli/process/supervisor.hpp"

namespace poolshim::cli {

struct DoctorRequest {
  bool json = false;
  Seconds timeout{60};  // For each of the two probes.
};

// Returns 0 if there is a device and everything works on all of them, and otherwise 1.
int doctor(const DoctorRequest& request, const Environment& environment);

}  // namespace poolshim::cli
