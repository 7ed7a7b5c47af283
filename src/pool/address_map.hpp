// Finds a block by address, across all pools. Thread-safe; its locks are taken last of all.
//
// It lists the blocks that are handed out or cached, in one short chain for each 16 KiB page, so a
// lookup costs the same however many blocks there are. The free of a live block takes no lock.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "pool/block.hpp"
#include "pool/spin_lock.hpp"

namespace poolshim {

// What a pointer query may know of a live block.
struct BlockIdentity {
  Address address = 0;
  std::size_t size = 0;
  std::uint64_t buffer_id = 0;
};

class AddressMap {
 public:
  static constexpr Address address_limit = Address{1} << 50;

  // Readies the map for blocks in this range, so that `insert` cannot fail.
  void cover(Address address, std::size_t size);

  void insert(Block* block);
  void erase(Block* block);

  // Takes the live block at `address` from the program. Of racing callers, one gets it.
  Block* claim(Address address) {
    Leaf* const leaf = leaf_of(address);
    if (leaf == nullptr) return nullptr;
    Block* const block = claim_in(*leaf, address);
    return block != nullptr ? block : claim_locked(*leaf, address);
  }

  // The live block whose requested bytes hold `address`, in the range that starts at `floor`.
  std::optional<BlockIdentity> identify(Address address, Address floor);

 private:
  static constexpr unsigned page_bits = 14;
  static constexpr unsigned fan_bits = 12;
  static constexpr std::size_t fan = std::size_t{1} << fan_bits;
  static constexpr unsigned leaf_bits = page_bits + fan_bits;
  static constexpr std::size_t longest_chain = (std::size_t{1} << page_bits) / block_alignment;

  struct Leaf {
    std::array<std::atomic<Block*>, fan> pages{};
    std::array<std::uint64_t, fan / 64> occupied{};
    SpinLock lock;  // Guards changes to the chains, and `occupied`.
  };
  using Branch = std::array<std::atomic<Leaf*>, fan>;

  static std::size_t page_of(Address address) { return (address >> page_bits) % fan; }

  Leaf* leaf_of(Address address) const {
    if (address >= address_limit) return nullptr;
    Branch* const branch = root_[address >> (leaf_bits + fan_bits)].load(std::memory_order_acquire);
    if (branch == nullptr) return nullptr;
    return (*branch)[(address >> leaf_bits) % fan].load(std::memory_order_acquire);
  }

  // Without the leaf's lock the walk may stray into another chain and miss, but it cannot claim a
  // wrong block.
  static Block* claim_in(Leaf& leaf, Address address) {
    Block* block = leaf.pages[page_of(address)].load(std::memory_order_acquire);
    for (std::size_t i = 0; block != nullptr && i < longest_chain; ++i) {
      Address expected = address;
      if (block->live.load(std::memory_order_relaxed) == address &&
          block->live.compare_exchange_strong(expected, 0, std::memory_order_acquire)) {
        return block;
      }
      block = block->next_in_page.load(std::memory_order_acquire);
    }
    return nullptr;
  }

  static Block* claim_locked(Leaf& leaf, Address address);
  static Block* last_at_or_before(const Leaf& leaf, Address address);

  std::array<std::atomic<Branch*>, fan> root_{};
};

extern constinit AddressMap address_map;

}  // namespace poolshim
