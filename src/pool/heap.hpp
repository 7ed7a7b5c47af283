// Cuts address ranges into blocks and merges them again. Knows nothing of CUDA or of threads: the
// owning pool's lock guards every call.
//
// A free block is in one FreeList, and merges with neighbours in the same list only. A block that
// has dependencies keeps all of them through every split and merge.
#pragma once

#include <deque>
#include <map>

#include "pool/block.hpp"
#include "pool/free_list.hpp"

namespace poolshim {

class Heap {
 public:
  Heap() = default;
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;
  ~Heap();

  // Both deal in one block that spans the range and is in no list.
  Block* add_range(Address address, std::size_t size);
  void remove_range(Block* block);

  // Makes `block`, which is in no list, free. Returns the block that now holds its bytes.
  Block* put(Block* block, FreeList& list);

  // Takes `size` bytes at `address` out of the free `block`, with their dependencies.
  Block* take(Block* block, Address address, std::size_t size);

  // Joins `block` and the one after it. Neither is in a list.
  void join(Block* block);

  // Gives `block`, which has none, one dependency.
  void depend(Block* block, Fence* fence, bool exact);

  // Removes the dependencies of `block`, handing each one's reference to `release(fence)`.
  template <class Release>
  void clear_dependencies(Block* block, Release release) {
    if (block->first_dependency == nullptr) return;
    for (Dependency* each = block->first_dependency; each != nullptr; each = each->next) {
      release(each->fence);
    }
    block->last_dependency->next = spare_dependencies_;
    spare_dependencies_ = block->first_dependency;
    block->first_dependency = block->last_dependency = nullptr;
  }

  // The first block of each range, by address.
  [[nodiscard]] const std::map<Address, Block*>& ranges() const { return ranges_; }

 private:
  Block* split(Block* block, std::size_t size);
  void split_dependencies(Block* front, Block* back);
  Block* new_block();
  void recycle(Block* block);
  Dependency* new_dependency(const Dependency& value);

  std::map<Address, Block*> ranges_;
  Block* spare_blocks_ = nullptr;
  Dependency* spare_dependencies_ = nullptr;
  std::deque<Dependency> dependencies_;
};

}  // namespace poolshim
