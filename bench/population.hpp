// Live blocks of random sizes, which are replaced in a random order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <vector>

#include "runtime.hpp"

namespace bench {

// The sizes and the order are drawn beforehand, and are the same for every allocator in every run.
template <class Allocator>
class Population {
 public:
  Population(std::size_t count, std::size_t largest) : blocks_(count), replacements_(draws) {
    std::minstd_rand random;
    std::uniform_int_distribution<std::uint32_t> any_size(1, static_cast<std::uint32_t>(largest));
    std::uniform_int_distribution<std::uint32_t> any_block(0,
                                                           static_cast<std::uint32_t>(count - 1));
    for (Replacement& replacement : replacements_) {
      replacement = {any_block(random), any_size(random)};
    }
    for (Block& block : blocks_) block = allocate(any_size(random));
  }
  Population(const Population&) = delete;
  Population& operator=(const Population&) = delete;
  ~Population() {
    for (const Block& block : blocks_) free(block);
  }

  void replace_one() {
    const Replacement replacement = replacements_[next_++ % draws];
    Block& block = blocks_[replacement.index];
    free(block);
    block = allocate(replacement.bytes);
  }

  [[nodiscard]] std::size_t count() const { return blocks_.size(); }

  [[nodiscard]] std::size_t used_bytes() const {
    std::size_t bytes = 0;
    for (const Block& block : blocks_) bytes += block.bytes;
    return bytes;
  }

 private:
  struct Block {
    void* pointer;
    std::size_t bytes;
  };
  struct Replacement {
    std::uint32_t index;
    std::uint32_t bytes;
  };
  static constexpr std::size_t draws = 1 << 21;

  Block allocate(std::size_t bytes) { return {allocator_.allocate(bytes, stream_.get()), bytes}; }
  void free(const Block& block) { allocator_.free(block.pointer, block.bytes, stream_.get()); }

  Allocator allocator_;
  Stream stream_;
  std::vector<Block> blocks_;
  std::vector<Replacement> replacements_;
  std::size_t next_ = 0;
};

}  // namespace bench
