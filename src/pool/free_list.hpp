// Free blocks that share a state, indexed by size in two levels (a power of two, then 32 steps
// within it) and queued by arrival. Every operation but the walks takes constant time.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "pool/block.hpp"

namespace poolshim {

class Lane;

class FreeList {
 public:
  explicit FreeList(Lane* lane = nullptr) : lane_(lane) {}

  // The lane that the blocks are pending on, if any.
  [[nodiscard]] Lane* lane() const { return lane_; }

  // A block of at least `size` bytes from the smallest class that has one, or null. It may miss a
  // block that fits within 3%.
  [[nodiscard]] Block* find(std::size_t size) const {
    constexpr int tries_in_own_class = 4;
    const unsigned own = class_of(size);
    Block* block = heads_[own];
    for (int i = 0; block != nullptr && i < tries_in_own_class; ++i, block = block->next_free) {
      if (block->size >= size) return block;
    }
    return first_from(own + 1);
  }

  void insert(Block* block) {
    const unsigned index = class_of(block->size);
    block->list = this;
    block->previous_free = nullptr;
    block->next_free = heads_[index];
    if (block->next_free != nullptr) block->next_free->previous_free = block;
    heads_[index] = block;
    steps_[index / steps] |= 1U << (index % steps);
    levels_ |= std::uint64_t{1} << (index / steps);

    block->older = newest_;
    block->newer = nullptr;
    (newest_ != nullptr ? newest_->newer : oldest_) = block;
    newest_ = block;
    bytes_ += block->size;
  }

  void erase(Block* block) {
    const unsigned index = class_of(block->size);
    Block* const previous = block->previous_free;
    (previous != nullptr ? previous->next_free : heads_[index]) = block->next_free;
    if (block->next_free != nullptr) block->next_free->previous_free = previous;
    if (heads_[index] == nullptr) {
      steps_[index / steps] &= ~(1U << (index % steps));
      if (steps_[index / steps] == 0) levels_ &= ~(std::uint64_t{1} << (index / steps));
    }

    (block->older != nullptr ? block->older->newer : oldest_) = block->newer;
    (block->newer != nullptr ? block->newer->older : newest_) = block->older;
    block->list = nullptr;
    bytes_ -= block->size;
  }

  // Visits every block of at least `size` bytes. `visit` must leave the list as it is.
  template <class Visit>
  void for_each(std::size_t size, Visit visit) const {
    for (Block* head = first_from(class_of(size)); head != nullptr;
         head = first_from(class_of(head->size) + 1)) {
      for (Block* block = head; block != nullptr; block = block->next_free) {
        if (block->size >= size) visit(block);
      }
    }
  }

  [[nodiscard]] Block* oldest() const { return oldest_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  // No block may be as large as this.
  static constexpr std::size_t size_limit = std::size_t{1} << 44;

 private:
  static constexpr unsigned step_bits = 5;
  static constexpr unsigned steps = 1U << step_bits;
  static constexpr unsigned levels = 32;

  static unsigned class_of(std::size_t size) {
    const std::size_t units = size / block_alignment;
    if (units < steps) return static_cast<unsigned>(units);
    const auto shift = static_cast<unsigned>(std::bit_width(units)) - step_bits - 1;
    return shift * steps + static_cast<unsigned>(units >> shift);
  }

  [[nodiscard]] Block* first_from(unsigned index) const {
    unsigned level = index / steps;
    std::uint32_t candidates = steps_[level] & (~0U << (index % steps));
    if (candidates == 0) {
      const std::uint64_t higher = levels_ >> (level + 1) << (level + 1);
      if (higher == 0) return nullptr;
      level = static_cast<unsigned>(std::countr_zero(higher));
      candidates = steps_[level];
    }
    return heads_[level * steps + static_cast<unsigned>(std::countr_zero(candidates))];
  }

  Lane* lane_;
  std::uint64_t levels_ = 0;
  std::size_t bytes_ = 0;
  Block* oldest_ = nullptr;
  Block* newest_ = nullptr;
  std::array<std::uint32_t, levels> steps_{};
  std::array<Block*, std::size_t{levels} * steps> heads_{};
};

}  // namespace poolshim
