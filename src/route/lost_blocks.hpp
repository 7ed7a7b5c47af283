// Blocks that died with their context while the program held them. The driver's would have lived
// on, so the program may still free them, once. Thread-safe.
#pragma once

#include <atomic>
#include <functional>
#include <span>

#include "driver/driver.hpp"
#include "pool/block.hpp"

namespace poolshim::route::lost {

void add(std::span<const Address> addresses);

extern constinit std::atomic<bool> any;
bool is_listed(Address address);

// Asked before anything else in a free.
inline bool contains(Address address) {
  return any.load(std::memory_order_relaxed) && is_listed(address);
}

// The address may have a new owner by now, and nothing tells its free from the stale one. Letting
// only the second take effect is safe in either order, if the first has done its `wait`.
CUresult free(Address address, const std::function<CUresult()>& wait);

}  // namespace poolshim::route::lost
