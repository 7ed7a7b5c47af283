// The operations on memory from cuMemHostAlloc.
#include "sim/sim.hpp"
#include "virtual_time.hpp"
#include "worker.hpp"

namespace stress {

void Worker::allocate_pinned() {
  constexpr std::size_t most_pinned = 4;
  // From 16 MiB the shim may fault the pages in on threads of its own, which no seed controls.
  constexpr std::size_t largest = 12 * mebibyte;
  if (pinned_.size() == most_pinned || random_.one_in(2)) free_pinned();
  // The cache is by size class, and these allocations are too few to share `recent_sizes_`.
  if (pinned_size_ == 0 || random_.one_in(4)) pinned_size_ = (pick_size() - 1) % largest + 1;

  const std::size_t bytes = pinned_size_;
  const auto flags = random_.one_of<unsigned>({0, 0, 0, CU_MEMHOSTALLOC_PORTABLE});
  const DriverCalls pinnings("cuMemHostAlloc");
  void* pointer = nullptr;
  const bool plain = flags == 0 && random_.one_in(2);
  if (!world_.granted(plain ? cuMemAllocHost(&pointer, bytes)
                            : cuMemHostAlloc(&pointer, bytes, flags))) {
    return;
  }
  if (pinnings.none()) count(world_.tally.pinned_hits);

  const Extent extent{reinterpret_cast<CUdeviceptr>(pointer), bytes};
  pinned_.push_back({extent, world_.claim(extent), nullptr, pick_stream(), Source::pinned});
  touch_on_cpu(extent);
  touch(*pinned_.back().stream, extent, random_.one_in(2));
}

// Work on the block is still queued. Programs leave it to the free to wait for that.
void Worker::free_pinned() {
  if (pinned_.empty()) return;
  Block block = random_.take_from(pinned_);
  touch(*block.stream, block.extent, random_.one_in(2));
  block.claim = nullptr;
  const auto start = VirtualTime::now();
  MUST(cuMemFreeHost(block.extent.pointer()));

  if (!world_.defers_pinned) {
    // The wait is for the whole device, so it covers the other blocks too.
    for (const Block& other : pinned_) touch_on_cpu(other.extent);
  } else if (world_.in_turns() && !world_.injecting) {
    require(VirtualTime::now() == start, "wait: a deferred cuMemFreeHost blocked its caller");
  }
}

}  // namespace stress
