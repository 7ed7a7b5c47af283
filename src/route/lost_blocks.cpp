#include "route/lost_blocks.hpp"

#include <mutex>
#include <unordered_set>

#include "pool/immortal.hpp"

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

bool remove(Address address) {
  auto& blocks = immortal<Blocks>();
  const std::lock_guard lock(blocks.mutex);
  const bool found = !blocks.addresses.extract(address).empty();
  any = !blocks.addresses.empty();
  return found;
}

}  // namespace poolshim::route::lost
