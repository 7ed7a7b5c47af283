#include "pool/ranges.hpp"

#include <map>
#include <mutex>
#include <shared_mutex>

#include "pool/immortal.hpp"

namespace poolshim::ranges {
namespace {

struct Table {
  struct Entry {
    std::size_t size;
    std::shared_ptr<StreamPool> pool;
  };
  std::shared_mutex mutex;
  std::map<Address, Entry> entries;
};

// Spares programs that never get our memory the lock.
constinit std::atomic<bool> ever_added{false};

}  // namespace

void add(Range range, std::shared_ptr<StreamPool> pool) {
  auto& table = immortal<Table>();
  const std::lock_guard lock(table.mutex);
  table.entries[range.address] = {range.size, std::move(pool)};
  ever_added = true;
}

void remove(Address floor) {
  auto& table = immortal<Table>();
  const std::lock_guard lock(table.mutex);
  table.entries.erase(floor);
}

Owner owner_of(Address address) {
  if (!ever_added) return {};
  auto& table = immortal<Table>();
  const std::shared_lock lock(table.mutex);
  auto entry = table.entries.upper_bound(address);
  if (entry == table.entries.begin()) return {};
  --entry;
  if (address - entry->first >= entry->second.size) return {};
  return {entry->second.pool, entry->first};
}

}  // namespace poolshim::ranges
