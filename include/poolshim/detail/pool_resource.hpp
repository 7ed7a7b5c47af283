// The calls of device_memory_resource and pinned_memory_resource, whose headers give the contracts.
#pragma once

#include <cstddef>

#include "poolshim/alignment.hpp"
#include "poolshim/cuda_error.hpp"
#include "poolshim/detail/abi.h"
#include "poolshim/memory_pool.hpp"
#include "poolshim/stream_view.hpp"

namespace poolshim::detail {

class pool_resource {
 public:
  [[nodiscard]] void* allocate(stream_view stream, std::size_t bytes,
                               std::size_t alignment = max_alignment) const {
    check_alignment(alignment);
    void* block = nullptr;
    throw_on_failure(poolshim_pool_allocate(pool_, &block, bytes, stream.get()),
                     "allocating on a stream");
    return block;
  }

  void deallocate(stream_view stream, void* block, std::size_t /*bytes*/,
                  std::size_t /*alignment*/ = max_alignment) const noexcept {
    poolshim_pool_free(pool_, block, stream.get());
  }

  [[nodiscard]] void* allocate_sync(std::size_t bytes,
                                    std::size_t alignment = max_alignment) const {
    check_alignment(alignment);
    void* block = nullptr;
    throw_on_failure(poolshim_pool_allocate_sync(pool_, &block, bytes), "allocating from a pool");
    return block;
  }

  void deallocate_sync(void* block, std::size_t /*bytes*/,
                       std::size_t /*alignment*/ = max_alignment) const noexcept {
    poolshim_pool_free_sync(pool_, block);
  }

  // The same four, as CCCL 3.0 names them.

  [[nodiscard]] void* allocate_async(std::size_t bytes, std::size_t alignment,
                                     stream_view stream) const {
    return allocate(stream, bytes, alignment);
  }

  void deallocate_async(void* block, std::size_t bytes, std::size_t alignment,
                        stream_view stream) const noexcept {
    deallocate(stream, block, bytes, alignment);
  }

  [[nodiscard]] void* allocate(std::size_t bytes, std::size_t alignment = max_alignment) const {
    return allocate_sync(bytes, alignment);
  }

  void deallocate(void* block, std::size_t bytes,
                  std::size_t alignment = max_alignment) const noexcept {
    deallocate_sync(block, bytes, alignment);
  }

 protected:
  explicit pool_resource(memory_pool& pool) noexcept : pool_(pool.pool_.get()) {}

  [[nodiscard]] bool shares_pool_with(const pool_resource& other) const noexcept {
    return pool_ == other.pool_;
  }

 private:
  poolshim_pool* pool_;
};

}  // namespace poolshim::detail
