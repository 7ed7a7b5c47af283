// cuda_memory_resource: device memory, as from cudaMalloc and cudaFree.
//
// - A block is on the calling thread's current device, or on device 0 if it has none, and is usable
//   at once on any stream. Deallocation waits for the device.
// - A power-of-two alignment up to 256 is served. Any other throws std::invalid_argument before
//   CUDA is touched.
// - Lack of memory throws std::bad_alloc, and any other failure cuda_error. Deallocation never
//   throws; it logs a warning.
// - Zero bytes give a null pointer, and deallocating null does nothing.
// - All instances are equal, and all calls are thread-safe.
#pragma once

#include <cstddef>

#include "poolshim/alignment.hpp"
#include "poolshim/cuda_error.hpp"
#include "poolshim/detail/abi.h"
#include "poolshim/detail/cccl.hpp"

namespace poolshim {

class cuda_memory_resource {
 public:
  [[nodiscard]] void* allocate_sync(std::size_t bytes,
                                    std::size_t alignment = max_alignment) const {
    detail::check_alignment(alignment);
    void* block = nullptr;
    detail::throw_on_failure(poolshim_malloc(&block, bytes), "allocating device memory");
    return block;
  }

  void deallocate_sync(void* block, std::size_t /*bytes*/,
                       std::size_t /*alignment*/ = max_alignment) const noexcept {
    poolshim_free(block);
  }

  // The same two, as CCCL 3.0 names them.

  [[nodiscard]] void* allocate(std::size_t bytes, std::size_t alignment = max_alignment) const {
    return allocate_sync(bytes, alignment);
  }

  void deallocate(void* block, std::size_t bytes,
                  std::size_t alignment = max_alignment) const noexcept {
    deallocate_sync(block, bytes, alignment);
  }

  friend constexpr bool operator==(const cuda_memory_resource&,
                                   const cuda_memory_resource&) noexcept {
    return true;
  }
  friend constexpr bool operator!=(const cuda_memory_resource&,
                                   const cuda_memory_resource&) noexcept {
    return false;
  }

#if POOLSHIM_HAS_DEFAULT_QUERIES
  using default_queries = ::cuda::mr::properties_list<::cuda::mr::device_accessible>;
#endif
};

#if POOLSHIM_HAS_CCCL
constexpr void get_property(const cuda_memory_resource&, ::cuda::mr::device_accessible) noexcept {}

static_assert(detail::is_synchronous_resource<cuda_memory_resource, ::cuda::mr::device_accessible>);
#endif

}  // namespace poolshim
