#include "memory/mappings.hpp"

#include <sys/mman.h>

#include <bit>
#include <map>
#include <thread>

#include <set>
#include "memory/deferred_frees.hpp"
#include "memory/peer_access.hpp"
#include "memory/retention.hpp"
#include "pool/backing.hpp"
#include "system/immortal.hpp"
#include "track/contexts.hpp"

namespace poolshim::mappings {
namespace {

// No address has these top bits, so no handle of the driver's has.
constexpr Handle handle_tag = Handle{0xB001} << 48;

// What a handle stands for.
struct Physical {
  Handle handle = 0;
  CUmemAllocationProp properties{};
  std::thread::id creator = std::this_thread::get_id();
  int references = 1;  // A mapping is one.
  bool has_contents = false;
};

// An allocation, kept for as long as a reservation or a handle needs it.
struct Store {
  // Without an owner it is only host addresses, for a reservation that found no memory.
  deferred::Allocation allocation;
  BlockIdentity range = {};  // The aligned part.
  std::optional<Physical> physical = {};
  bool is_reserved = false;
  bool is_mapped = false;
  std::map<int, CUmemAccess_flags> access = {};

  [[nodiscard]] bool is_dead() const { return allocation.owner && allocation.owner->dead; }
  [[nodiscard]] bool has_memory(std::size_t bytes) const {
    return range.size == bytes && allocation.owner && !is_dead();
  }
  [[nodiscard]] bool is_spare(std::size_t bytes) const {
    return has_memory(bytes) && !is_reserved && physical && !physical->has_contents;
  }
  [[nodiscard]] int device() const { return allocation.owner->device; }
};

struct Stores {
  template <class Test>
  Store* first(Test test) {
    const auto found = std::ranges::find_if(all, [&](auto& each) { return test(each.second); });
    return found != all.end() ? &found->second : nullptr;
  }

  Store* of(Handle handle) {
    return first([&](const Store& store) {
      return store.physical && store.physical->handle == handle &&
             store.physical->references > (store.is_mapped ? 1 : 0);
    });
  }

  Store* reserved_at(Address address) {
    const auto after = all.upper_bound(address);
    Store* const store = after != all.begin() ? &std::prev(after)->second : nullptr;
    return store && store->is_reserved && address - store->range.address < store->range.size
               ? store
               : nullptr;
  }

  Store* exactly(Address address, std::size_t bytes) {
    Store* const store = reserved_at(address);
    return store && store->range.address == address && store->range.size == bytes ? store : nullptr;
  }

  // The driver gives a dead context's addresses out again, though the program may still name them.
  Store* overlapping(Address address, std::size_t bytes) {
    return first([&](const Store& store) {
      return store.range.address < address + bytes &&
             address < store.range.address + store.range.size;
    });
  }

  void add(Store store) {
    while (const Store* dead = overlapping(store.range.address, store.range.size))
      all.erase(Address{dead->range.address});
    const Address address = store.range.address;
    all.emplace(address, std::move(store));
  }

  // Takes it out if nothing needs it. Give the result to `give_back`, without the lock.
  deferred::Allocation drop(const Store& store) {
    if (store.is_reserved || store.physical) return {};
    return all.extract(store.range.address).mapped().allocation;
  }

  Mutex<Rank::leaf> mutex;
  std::map<Address, Store> all;
};

constinit std::atomic<bool> ever_used{false};
constinit std::atomic<Handle> handles_made{0};

auto stores() { return Locked(immortal<Stores>()); }

// None of the driver's VMM calls waits for the device, as cuMemFree would. Where there are several
// contexts, a collective that waits for this thread could start just after the device was seen
// idle.
void give_back(const deferred::Allocation& allocation) {
  if (allocation.bytes == 0) return;
  if (allocation.owner == nullptr) {
    munmap(std::bit_cast<void*>(allocation.address), allocation.bytes);
  } else if (allocation.owner->survives()) {
    deferred::free_unused(allocation);
    if (!has_several_contexts() && is_quiet(*allocation.owner))
      return deferred::release_in(*allocation.owner);
    start_decay();
  }
}

// Runs `change` under the lock. It names the store that may have become needless, or null to
// refuse.
template <class Change>
CUresult change_store(Change change) {
  deferred::Allocation needless;
  {
    const auto table = stores();
    const Store* const store = change(*table);
    if (store == nullptr) return CUDA_ERROR_INVALID_VALUE;
    needless = table->drop(*store);
  }
  give_back(needless);
  return CUDA_SUCCESS;
}

void drop_reference(Store& store) {
  if (--store.physical->references == 0) store.physical.reset();
}

// A primary context is retained, so that the program's last release does not end the mapping.
CUresult find_home(int device, std::shared_ptr<Context>* home) {
  const bool is_current = find_current_context(home) == CUDA_SUCCESS && (*home)->device == device &&
                          !is_green((*home)->handle) && *home != known_primary_context(device);
  return is_current ? CUDA_SUCCESS : find_primary_context(device, home);
}

// An allocation of whole pages is usually aligned to them, so padding is the second try.
CUresult allocate(int device, std::size_t bytes, std::size_t alignment, Store* store) {
  ever_used = true;
  deferred::Allocation made;
  if (const CUresult result = find_home(device, &made.owner)) return result;
  made.bytes = bytes + (alignment > granularity ? alignment : 0);
  std::vector<deferred::Allocation> at_dead_addresses;  // Held, so that the next try is elsewhere.
  CUresult result = CUDA_SUCCESS;
  const auto try_once = [&] {
    return with_room(device, made.bytes, nullptr,
                     [&] { return allocate_if_it_fits(device, &made.address, made.bytes); });
  };
  while ((result = call_in(*made.owner, try_once)) == CUDA_SUCCESS) {
    if (stores()->overlapping(made.address, made.bytes) != nullptr) {
      at_dead_addresses.push_back(made);
    } else if (made.bytes == bytes && made.address % alignment != 0) {
      give_back(made);
      made.bytes += alignment;
    } else {
      *store = {made, {round_up(made.address, alignment), bytes}};
      break;
    }
  }
  std::ranges::for_each(at_dead_addresses, give_back);
  return result;
}

CUresult take_host_addresses(std::size_t bytes, std::size_t alignment, Store* store) {
  void* const start = mmap(nullptr, bytes + alignment, PROT_NONE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  const auto address = std::bit_cast<Address>(start);
  *store = {{address, bytes + alignment, nullptr}, {round_up(address, alignment), bytes}};
  return CUDA_SUCCESS;
}

constexpr Outcome unsupported(std::string_view pattern) {
  return {CUDA_ERROR_NOT_SUPPORTED, pattern};
}

constexpr Outcome sparse_growth =
    unsupported("sparse growth: a reservation that is larger than the handle mapped there");

Outcome may_map(const Store& source, const Store& place, Address address, std::size_t bytes,
                std::size_t offset) {
  if (offset != 0 || bytes != source.range.size) return unsupported("mapping a part of a handle");
  if (place.is_mapped || bytes > place.range.address + place.range.size - address)
    return {CUDA_ERROR_INVALID_VALUE};
  if (bytes != place.range.size) return sparse_growth;
  if (source.is_mapped) return unsupported("aliasing: one handle at two addresses");
  if (place.allocation.owner == nullptr) {
    return {CUDA_ERROR_OUT_OF_MEMORY, "a reservation that was made while the device was full"};
  }
  if (place.is_dead()) return unsupported("a reservation that has outlived its context");
  if (&source == &place) return {};
  if (source.physical->has_contents || (place.physical && place.physical->has_contents)) {
    return unsupported("remapping: a handle that has been mapped is tied to its first address");
  }
  return source.device() == place.device()
             ? Outcome{}
             : unsupported("a reservation that was made while another device was current");
}

}  // namespace

bool is_ours(Handle handle) { return handle >> 48 == handle_tag >> 48; }

std::optional<Reservation> find(Address address) {
  if (!ever_used.load(std::memory_order_relaxed)) return std::nullopt;
  const auto table = stores();
  const Store* const store = table->reserved_at(address);
  if (store == nullptr || store->is_dead()) return std::nullopt;
  return Reservation{store->range, store->is_mapped};
}

bool awaits_reservation(std::size_t bytes) {
  return ever_used && stores()->first([&](const Store& store) {
    return store.is_spare(bytes) && store.physical->creator == std::this_thread::get_id();
  });
}

CUresult create(Handle* handle, std::size_t bytes, const CUmemAllocationProp& properties) {
  const Physical physical{handle_tag | ++handles_made, properties};
  const int device = properties.location.id;
  const auto is_vacant = [&](const Store& store) {
    return store.has_memory(bytes) && !store.physical && store.device() == device;
  };
  if (const auto table = stores(); Store* const vacant = table->first(is_vacant)) {
    vacant->physical = physical;
    *handle = physical.handle;
    return CUDA_SUCCESS;
  }
  Store store;
  if (const CUresult result = allocate(device, bytes, granularity, &store)) return result;
  store.physical = physical;
  stores()->add(std::move(store));
  *handle = physical.handle;
  return CUDA_SUCCESS;
}

Outcome reserve(Address* address, std::size_t bytes, std::size_t alignment, int device) {
  alignment = std::max(alignment, granularity);
  for (const bool of_this_thread : {true, false}) {
    const auto table = stores();
    Store* spare = nullptr;  // The oldest, since handles are usually mapped in their order.
    for (auto& [start, store] : table->all) {
      if (store.is_spare(bytes) && start % alignment == 0 &&
          (of_this_thread ? store.physical->creator == std::this_thread::get_id()
                          : store.device() == device) &&
          (spare == nullptr || store.physical->handle < spare->physical->handle))
        spare = &store;
    }
    if (spare == nullptr) continue;
    spare->is_reserved = true;
    *address = spare->range.address;
    return {};
  }
  std::size_t capacity = 0;
  if (const CUresult result = below.device_total_mem(&capacity, device)) return {result};
  if (bytes > capacity) return sparse_growth;

  Store store;
  CUresult result = allocate(device, bytes, alignment, &store);
  // The driver would run out only at cuMemCreate, and so will we.
  if (result == CUDA_ERROR_OUT_OF_MEMORY) result = take_host_addresses(bytes, alignment, &store);
  if (result != CUDA_SUCCESS) return {result};
  store.is_reserved = true;
  *address = store.range.address;
  stores()->add(std::move(store));
  return {};
}

Outcome map(Address address, std::size_t bytes, std::size_t offset, Handle handle) {
  Outcome outcome{CUDA_ERROR_INVALID_VALUE};
  change_store([&](Stores& table) -> Store* {
    Store* const source = table.of(handle);
    Store* const place = table.reserved_at(address);
    if (source == nullptr || place == nullptr) return nullptr;
    outcome = may_map(*source, *place, address, bytes, offset);
    if (outcome.result != CUDA_SUCCESS) return nullptr;
    if (source != place) source->physical.swap(place->physical);
    ++place->physical->references;
    place->physical->has_contents = place->is_mapped = true;
    place->range.buffer_id = new_buffer_id();
    return source;
  });
  return outcome;
}

CUresult unmap(Address address, std::size_t bytes) {
  return change_store([&](Stores& table) -> Store* {
    Store* const store = table.exactly(address, bytes);
    if (store == nullptr || !std::exchange(store->is_mapped, false)) return nullptr;
    store->access.clear();
    drop_reference(*store);
    return store;
  });
}

CUresult free_addresses(Address address, std::size_t bytes) {
  return change_store([&](Stores& table) -> Store* {
    Store* const store = table.exactly(address, bytes);
    if (store == nullptr || store->is_mapped) return nullptr;
    store->is_reserved = false;
    return store;
  });
}

CUresult retain(Handle* handle, Address address) {
  return change_store([&](Stores& table) -> Store* {
    Store* const store = table.reserved_at(address);
    if (store == nullptr || !store->is_mapped || handle == nullptr) return nullptr;
    ++store->physical->references;
    *handle = store->physical->handle;
    return store;
  });
}

CUresult release(Handle handle) {
  return change_store([&](Stores& table) {
    Store* const store = table.of(handle);
    if (store != nullptr) drop_reference(*store);
    return store;
  });
}

std::optional<CUmemAllocationProp> properties_of(Handle handle) {
  const auto table = stores();
  const Store* const store = table->of(handle);
  return store != nullptr ? std::optional(store->physical->properties) : std::nullopt;
}

CUresult set_access(Address address, std::size_t bytes, std::span<const CUmemAccessDesc> access) {
  std::shared_ptr<Context> home;
  if (const auto table = stores(); const Store* store = table->exactly(address, bytes)) {
    if (store->is_mapped) home = store->allocation.owner;
  }
  if (home == nullptr || access.empty()) return CUDA_ERROR_INVALID_VALUE;
  for (const auto [location, flags] : access) {
    const bool is_known = flags == CU_MEM_ACCESS_FLAGS_PROT_NONE ||
                          flags == CU_MEM_ACCESS_FLAGS_PROT_READ ||
                          flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    if (location.type != CU_MEM_LOCATION_TYPE_DEVICE || !is_known) return CUDA_ERROR_INVALID_VALUE;
    if (location.id == home->device) continue;
    int can_reach = 0;
    below.device_can_access_peer(&can_reach, location.id, home->device);
    if (can_reach == 0) return CUDA_ERROR_INVALID_DEVICE;
  }
  CUresult result = change_store([&](Stores& table) {
    Store* const store = table.exactly(address, bytes);
    for (const auto [location, flags] : store != nullptr ? access : access.first(0))
      store->access[location.id] = flags;
    return store;
  });
  for (const auto [location, flags] : access) {
    if (result != CUDA_SUCCESS || location.id == home->device ||
        flags == CU_MEM_ACCESS_FLAGS_PROT_NONE)
      continue;
    // XLA names every device, and a context on each would take their memory.
    note_cut_off(location.id);
    if (is_primary_active(below, location.id)) result = enable_peer_access(location.id, home);
  }
  return result;
}

void grant_peer_access(int device) {
  if (!ever_used) return;
  std::set<std::shared_ptr<Context>> homes;
  for (const auto table = stores(); const auto& [start, store] : table->all) {
    if (value_at(store.access, device) > CU_MEM_ACCESS_FLAGS_PROT_NONE && store.device() != device)
      homes.insert(store.allocation.owner);
  }
  for (const auto& home : homes) enable_peer_access(device, home);
}

CUmemAccess_flags access_of(Address address, int device) {
  const auto table = stores();
  const Store* const store = table->reserved_at(address);
  const auto flags = store != nullptr ? value_at(store->access, device) : std::nullopt;
  return flags.value_or(CU_MEM_ACCESS_FLAGS_PROT_NONE);
}

std::size_t count_mapped_in(const Context& context) {
  if (!ever_used) return 0;
  const auto table = stores();
  return std::ranges::count_if(table->all, [&](const auto& each) {
    return each.second.is_mapped && each.second.allocation.owner.get() == &context;
  });
}

}  // namespace poolshim::mappings
