// Blocks that died with their context while the program held them. The driver's would have lived
// on, so the program may still free them, once. Thread-safe.
#pragma once

#include <atomic>
#include <span>

#include "pool/block.hpp"

namespace poolshim::route::lost {

void add(std::span<const Address> addresses);

extern constinit std::atomic<bool> any;
bool remove(Address address);

// Asked before anything else. The address may have a new owner by now, and nothing tells its free
// from the stale one; letting only the second take effect is safe in either order.
inline bool accept_free(Address address) {
  return any.load(std::memory_order_relaxed) && remove(address);
}

}  // namespace poolshim::route::lost
