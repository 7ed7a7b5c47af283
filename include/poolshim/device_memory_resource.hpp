// device_memory_pool and device_memory_resource: stream-ordered device memory. The pool is the
// driver's where that works, and poolshim's where it does not. See memory_pool.hpp for its
// lifetime.
//
// - allocate(stream, ...) gives a block for the work enqueued on that stream from then on.
//   deallocate(stream, ...) gives it back once the work enqueued there so far is done. Neither
//   waits for the stream. Any other stream that uses the block must be ordered between the two.
// - allocate_sync gives a block that is usable at once on any stream. deallocate_sync takes a block
//   that no pending work uses, and applies the release threshold. The pairs may be mixed.
// - Applying the threshold can wait for the device. With the default threshold, it never does.
// - A power-of-two alignment up to 256 is served. Any other throws std::invalid_argument before
//   CUDA is touched.
// - Lack of memory, or a full pool, throws std::bad_alloc, and any other failure cuda_error.
//   Deallocation never throws; it logs a warning.
// - Zero bytes give a null pointer, and deallocating null does nothing.
// - Two resources are equal when they share a pool. All calls are thread-safe.
#pragma once

#include "poolshim/detail/cccl.hpp"
#include "poolshim/detail/pool_resource.hpp"
#include "poolshim/memory_pool.hpp"

namespace poolshim {

class device_memory_pool : public memory_pool {
 public:
  // Throws std::invalid_argument if the initial size exceeds the maximum, and otherwise as an
  // allocation does.
  explicit device_memory_pool(int device, const pool_properties& properties = {})
      : memory_pool(properties, poolshim_device_pool_create, device) {}
};

class device_memory_resource : public detail::pool_resource {
 public:
  device_memory_resource(device_memory_pool& pool) noexcept : pool_resource(pool) {}

  friend bool operator==(const device_memory_resource& left,
                         const device_memory_resource& right) noexcept {
    return left.shares_pool_with(right);
  }
  friend bool operator!=(const device_memory_resource& left,
                         const device_memory_resource& right) noexcept {
    return !(left == right);
  }

#if POOLSHIM_HAS_DEFAULT_QUERIES
  using default_queries = ::cuda::mr::properties_list<::cuda::mr::device_accessible>;
#endif
};

#if POOLSHIM_HAS_CCCL
constexpr void get_property(const device_memory_resource&, ::cuda::mr::device_accessible) noexcept {
}

static_assert(
    detail::is_stream_ordered_resource<device_memory_resource, ::cuda::mr::device_accessible>);
#endif

}  // namespace poolshim
