#include "pool/address_map.hpp"

#include <bit>
#include <mutex>

namespace poolshim {
namespace {

// Far above any id that the driver will reach.
constinit std::atomic<std::uint64_t> next_buffer_id{std::uint64_t{1} << 48};

template <class Node>
Node& ensure(std::atomic<Node*>& slot) {
  Node* node = slot.load(std::memory_order_acquire);
  if (node != nullptr) return *node;
  auto made = std::make_unique<Node>();
  return slot.compare_exchange_strong(node, made.get()) ? *made.release() : *node;
}

}  // namespace

constinit AddressMap address_map;

void AddressMap::cover(Address address, std::size_t size) {
  for (Address leaf = address >> leaf_bits; leaf <= (address + size - 1) >> leaf_bits; ++leaf) {
    ensure(ensure(root_[leaf / fan])[leaf % fan]);
  }
}

void AddressMap::insert(Block* block) {
  Leaf& leaf = *leaf_of(block->address);
  const std::size_t page = page_of(block->address);
  const std::lock_guard lock(leaf.lock);
  block->next_in_page.store(leaf.pages[page].load(std::memory_order_relaxed),
                            std::memory_order_release);
  leaf.pages[page].store(block, std::memory_order_release);
  leaf.occupied[page / 64] |= std::uint64_t{1} << (page % 64);
}

void AddressMap::erase(Block* block) {
  Leaf& leaf = *leaf_of(block->address);
  const std::size_t page = page_of(block->address);
  const std::lock_guard lock(leaf.lock);
  std::atomic<Block*>* link = &leaf.pages[page];
  while (link->load(std::memory_order_relaxed) != block) {
    link = &link->load(std::memory_order_relaxed)->next_in_page;
  }
  link->store(block->next_in_page.load(std::memory_order_relaxed), std::memory_order_release);
  if (leaf.pages[page].load(std::memory_order_relaxed) == nullptr) {
    leaf.occupied[page / 64] &= ~(std::uint64_t{1} << (page % 64));
  }
}

Block* AddressMap::claim_locked(Leaf& leaf, Address address) {
  const std::lock_guard lock(leaf.lock);
  return claim_in(leaf, address);
}

Block* AddressMap::last_at_or_before(const Leaf& leaf, Address address) {
  const std::size_t page = page_of(address);
  std::uint64_t mask = ~std::uint64_t{0} >> (63 - page % 64);
  for (std::size_t word = page / 64 + 1; word-- > 0; mask = ~std::uint64_t{0}) {
    for (std::uint64_t pages = leaf.occupied[word] & mask; pages != 0;
         pages ^= std::bit_floor(pages)) {
      Block* last = nullptr;
      for (Block* block = leaf.pages[word * 64 + std::bit_width(pages) - 1]; block != nullptr;
           block = block->next_in_page) {
        if (block->address <= address && (last == nullptr || block->address > last->address)) {
          last = block;
        }
      }
      if (last != nullptr) return last;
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
    if (block->live == 0 || address - block->address >= block->requested) break;
    if (block->buffer_id == 0) block->buffer_id = next_buffer_id++;
    return BlockIdentity{block->address, block->requested, block->buffer_id};
  }
  return std::nullopt;
}

}  // namespace poolshim
