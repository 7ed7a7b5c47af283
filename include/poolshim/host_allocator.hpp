// host_allocator<T>: a standard allocator over a pinned_memory_pool and a stream. Both must outlive
// the containers that use it.
//
// - Allocation never waits for a stream, and the CPU may write to the memory at once.
// - Deallocation is ordered on the stream. So a container of trivially destructible elements may be
//   destroyed, or may reallocate, right after a copy to or from it is enqueued there. Changing its
//   elements still races with the copy.
// - A default stream is that of the thread and device that deallocate.
// - allocate throws std::bad_array_new_length if the size overflows, and otherwise as
//   pinned_memory_resource does.
// - Two allocators are equal when they share a pool and a stream, whatever their value types. The
//   allocator follows the memory in a move or a swap, so a block stays with its stream.
#pragma once

#include <cstddef>
#include <limits>
#include <memory>
#include <new>
#include <type_traits>

#include "poolshim/pinned_memory_resource.hpp"
#include "poolshim/stream_view.hpp"

namespace poolshim {

template <class T>
class host_allocator {
 public:
  using value_type = T;
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;

  host_allocator(pinned_memory_resource resource, stream_view stream) noexcept
      : resource_(resource), stream_(stream) {}

  template <class U>
  host_allocator(const host_allocator<U>& other) noexcept
      : resource_(other.resource()), stream_(other.stream()) {}

  [[nodiscard]] T* allocate(std::size_t count) const {
    static_assert(alignof(T) <= max_alignment, "pinned blocks are aligned to 256 bytes at most");
    if (count > std::numeric_limits<std::size_t>::max() / sizeof(T)) {
      throw std::bad_array_new_length();
    }
    return static_cast<T*>(resource_.allocate(stream_, count * sizeof(T), alignof(T)));
  }

  void deallocate(T* block, std::size_t count) const noexcept {
    resource_.deallocate(stream_, block, count * sizeof(T), alignof(T));
  }

  [[nodiscard]] pinned_memory_resource resource() const noexcept { return resource_; }
  [[nodiscard]] stream_view stream() const noexcept { return stream_; }

 private:
  pinned_memory_resource resource_;
  stream_view stream_;
};

template <class T, class U>
bool operator==(const host_allocator<T>& left, const host_allocator<U>& right) noexcept {
  return left.resource() == right.resource() && left.stream() == right.stream();
}

template <class T, class U>
bool operator!=(const host_allocator<T>& left, const host_allocator<U>& right) noexcept {
  return !(left == right);
}

static_assert(std::is_same_v<std::allocator_traits<host_allocator<int>>::rebind_alloc<char>,
                             host_allocator<char>>);
static_assert(std::is_nothrow_constructible_v<host_allocator<char>, const host_allocator<int>&>);
static_assert(!std::allocator_traits<host_allocator<int>>::is_always_equal::value);

}  // namespace poolshim
