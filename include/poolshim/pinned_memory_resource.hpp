// pinned_memory_pool and pinned_memory_resource: page-locked host memory that every device can
// access. The pool is the driver's where that is safe, and poolshim's where it is not. See
// memory_pool.hpp for its lifetime.
//
// - A new block, from allocate(stream, ...) or allocate_sync, is usable at once by the CPU and on
//   any stream. Allocation never waits for a stream's work, so a block whose deallocation is still
//   pending counts against the pool's maximum size.
// - deallocate(stream, ...) does not wait. The block is reused only after the work enqueued on that
//   stream so far has completed. deallocate_sync takes a block that no pending work uses, and
//   applies the release threshold. The pairs may be mixed.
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

class pinned_memory_pool : public memory_pool {
 public:
  // Throws std::invalid_argument if the initial size exceeds the maximum, and otherwise as an
  // allocation does.
  explicit pinned_memory_pool(const pool_properties& properties = {})
      : memory_pool(properties, poolshim_pinned_pool_create) {}
};

class pinned_memory_resource : public detail::pool_resource {
 public:
  pinned_memory_resource(pinned_memory_pool& pool) noexcept : pool_resource(pool) {}

  friend bool operator==(const pinned_memory_resource& left,
                         const pinned_memory_resource& right) noexcept {
    return left.shares_pool_with(right);
  }
  friend bool operator!=(const pinned_memory_resource& left,
                         const pinned_memory_resource& right) noexcept {
    return !(left == right);
  }

#if POOLSHIM_HAS_DEFAULT_QUERIES
  using default_queries =
      ::cuda::mr::properties_list<::cuda::mr::host_accessible, ::cuda::mr::device_accessible>;
#endif
};

#if POOLSHIM_HAS_CCCL
constexpr void get_property(const pinned_memory_resource&, ::cuda::mr::host_accessible) noexcept {}
constexpr void get_property(const pinned_memory_resource&, ::cuda::mr::device_accessible) noexcept {
}

static_assert(detail::is_stream_ordered_resource<
              pinned_memory_resource, ::cuda::mr::host_accessible, ::cuda::mr::device_accessible>);
#endif

}  // namespace poolshim
