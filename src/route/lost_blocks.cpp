#include "route/lost_blocks.hpp"

#include <mutex>
#include <unordered_set>

#include "pool/immortal.hpp"
#include "route/captures.hpp"

namespace poolshim::route::lost {
namespace {

struct Blocks {
  std::mutex mutex;
  std::unordered_multiset<Address> addresses;
};

}  // namespace

constinit std::atomic<bool> any{false};

void add(std::span<const Address> addresses) {
  auto& blocks = immortal<Blocks>();
  const std::lock_guard lock(blocks.mutex);
  blocks.addresses.insert(addresses.begin(), addresses.end());
  any = !blocks.addresses.empty();
}

bool is_listed(Address address) {
  auto& blocks = immortal<Blocks>();
  const std::lock_guard lock(blocks.mutex);
  return blocks.addresses.contains(address);
}

CUresult free(Address address, const std::function<CUresult()>& wait) {
  unsigned type = 0;
  if (below.pointer_get_attribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) == 0) {
    if (const NoCapture no_capture; no_capture) wait();
  }
  auto& blocks = immortal<Blocks>();
  const std::lock_guard lock(blocks.mutex);
  const bool found = !blocks.addresses.extract(address).empty();
  any = !blocks.addresses.empty();
  return found ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace poolshim::route::lost
