#include "pool/address_map.hpp"

#include <algorithm>
#include <bit>
#include <mutex>
#include <utility>

#include "pool/records.hpp"

namespace poolshim {
namespace {

// Far above any id that the driver will reach.
constinit std::atomic<std::uint64_t> next_buffer_id{std::uint64_t{1} << 48};

template <class Node>
Node& ensure(std::atomic<Node*>& slot) {
  Node* node = slot.load(std::memory_order_acquire);
  if (node != nullptr) return *node;
  Node* const made = new_record<Node>();
  return slot.compare_exchange_strong(node, made) ? *made : *node;
}

}  // namespace

constinit AddressMap address_map;

std::uint64_t new_buffer_id() { return next_buffer_id++; }

void AddressMap::cover(Address address, std::size_t size) {
  for (Address leaf = address >> leaf_bits; leaf <= (address + size - 1) >> leaf_bits; ++leaf) {
    ensure(ensure(root_[leaf / fan])[leaf % fan]);
  }
}

void AddressMap::insert(Block* block) {
  Leaf& leaf = *leaf_of(block->address);
  const std::size_t index = page_of(block->address);
  const std::lock_guard lock(leaf.lock);
  const Page page = leaf.pages[index].load(std::memory_order_relaxed);
  if (page == 0) {
    leaf.pages[index].store(reinterpret_cast<Page>(block), std::memory_order_release);
    leaf.occupied[index / 64] |= std::uint64_t{1} << (index % 64);
    return;
  }
  Crowd* crowd = crowd_of(page);
  const auto admit = [&](Block* each) {
    crowd->blocks[place_of(each->address)].store(each, std::memory_order_release);
    ++crowd->count;
  };
  if (crowd == nullptr) {
    crowd = leaf.spare_crowds != nullptr
                ? std::exchange(leaf.spare_crowds, leaf.spare_crowds->next_spare)
                : new_record<Crowd>();
    admit(reinterpret_cast<Block*>(page));
    leaf.pages[index].store(reinterpret_cast<Page>(crowd) + 1, std::memory_order_release);
  }
  admit(block);
}

void AddressMap::erase(Block* block) {
  Leaf& leaf = *leaf_of(block->address);
  const std::size_t index = page_of(block->address);
  const std::lock_guard lock(leaf.lock);
  if (Crowd* crowd = crowd_of(leaf.pages[index].load(std::memory_order_relaxed))) {
    crowd->blocks[place_of(block->address)].store(nullptr, std::memory_order_relaxed);
    if (--crowd->count > 0) return;
    crowd->next_spare = std::exchange(leaf.spare_crowds, crowd);
  }
  leaf.pages[index].store(0, std::memory_order_relaxed);
  leaf.occupied[index / 64] &= ~(std::uint64_t{1} << (index % 64));
}

Block* AddressMap::last_in(Page page, Address address) {
  const auto fits = [&](const Block* block) { return block && block->address <= address; };
  const Crowd* const crowd = crowd_of(page);
  if (crowd == nullptr) {
    auto* const block = reinterpret_cast<Block*>(page);
    return fits(block) ? block : nullptr;
  }
  const auto last = std::find_if(crowd->blocks.rbegin(), crowd->blocks.rend(), fits);
  return last != crowd->blocks.rend() ? last->load() : nullptr;
}

Block* AddressMap::last_at_or_before(const Leaf& leaf, Address address) {
  const std::size_t page = page_of(address);
  std::uint64_t mask = ~std::uint64_t{0} >> (63 - page % 64);
  for (std::size_t word = page / 64 + 1; word-- > 0; mask = ~std::uint64_t{0}) {
    for (std::uint64_t pages = leaf.occupied[word] & mask; pages != 0;
         pages ^= std::bit_floor(pages)) {
      const Page entry = leaf.pages[word * 64 + std::bit_width(pages) - 1];
      if (Block* last = last_in(entry, address)) return last;
    }
  }
  return nullptr;
}

std::optional<BlockIdentity> AddressMap::identify(Address address, Address floor) {
  for (Address probe = address; probe >= floor; probe = (probe >> leaf_bits << leaf_bits) - 1) {
    Leaf* const leaf = leaf_of(probe);
    if (leaf == nullptr) break;
    const std::lock_guard lock(leaf->lock);
    Block* const block = last_at_or_before(*leaf, probe);
    if (block == nullptr) continue;
    if (block->live == 0 || address - block->address >= block->requested()) break;
    if (!block->has_buffer_id.exchange(true)) block->buffer_id = new_buffer_id();
    return BlockIdentity{block->address, block->requested(), block->buffer_id};
  }
  return std::nullopt;
}

}  // namespace poolshim
