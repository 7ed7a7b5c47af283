// The part of `poolshim doctor` that touches the driver, in a process of its own. It is an ordinary
// CUDA program, and knows nothing of what the shim will choose.
//
// It appends JSON lines to a file as it goes, so that a crash or a hang loses nothing. Each is an
// object with a JSON pointer into the doctor's findings, `at`, and the `value` to put there. The
// value at /calling is the driver call that was made last.
#pragma once

#include <string>

namespace poolshim::cli {

struct ProbeRequest {
  std::string notes;      // The file to append to.
  bool exercise = false;  // Use each feature, instead of describing the devices.
};

int probe(const ProbeRequest& request);

}  // namespace poolshim::cli
