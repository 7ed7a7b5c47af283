// Memory that lives in a context reaches another device only through peer access between whole
// contexts. We turn that on for a pool, and show the program only its own setting. Thread-safe.
#pragma once

#include "pool/context.hpp"

namespace poolshim::route {

// From the primary context of `device` to `home`. It stays on for as long as both live.
CUresult enable_peer_access(int device, const std::shared_ptr<Context>& home);

void forget_peer_access(const Context& context);
// After a retain of the device's primary context: a pool's access outlasts a reset of the peer.
void restore_peer_access(int device);

}  // namespace poolshim::route
