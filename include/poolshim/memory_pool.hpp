// What device_memory_pool and pinned_memory_pool share.
//
// A pool owns memory; resources and allocators refer to it, and must not be used once it is gone.
// It can be moved, which they survive. A moved-from pool can only be assigned to or destroyed. All
// other calls are thread-safe.
//
// Deallocate every block before the pool is destroyed; the deallocations may still be pending on
// their streams. Without the preload, destroying one of poolshim's own pools can wait for the
// device, as cudaFree does.
#pragma once

#include <cstddef>
#include <limits>
#include <memory>
#include <stdexcept>

#include "poolshim/cuda_error.hpp"
#include "poolshim/detail/abi.h"

namespace poolshim {

struct pool_properties {
  // Reserved when the pool is made. A lower release threshold lets it go again.
  std::size_t initial_size = 0;
  // While the pool holds more than this, idle memory goes back at a deallocate_sync. With the
  // driver's pool or under the preload, it also does at the program's own synchronisations.
  std::size_t release_threshold = std::numeric_limits<std::size_t>::max();
  // The pool does not grow past this, rounded up to its unit of growth. 0 is no limit.
  std::size_t max_size = 0;
};

namespace detail {
class pool_resource;
}

class memory_pool {
 public:
  // The requested sizes of the live blocks, added up.
  [[nodiscard]] std::size_t used_bytes() const { return read(poolshim_pool_used_bytes); }

  // All that the pool holds, used or idle.
  [[nodiscard]] std::size_t reserved_bytes() const { return read(poolshim_pool_reserved_bytes); }

  // Waits for the device, then gives back what idle memory it can without going below `bytes`.
  void trim_to(std::size_t bytes) {
    detail::throw_on_failure(poolshim_pool_trim_to(pool_.get(), bytes), "trimming a pool");
  }

 protected:
  template <class Create, class... Location>
  memory_pool(const pool_properties& properties, Create create, Location... location) {
    if (properties.max_size != 0 && properties.initial_size > properties.max_size) {
      throw std::invalid_argument("poolshim: a pool's initial_size exceeds its max_size");
    }
    poolshim_pool* pool = nullptr;
    detail::throw_on_failure(create(&pool, location..., properties.initial_size,
                                    properties.release_threshold, properties.max_size),
                             "creating a pool");
    pool_.reset(pool);
  }
  memory_pool(memory_pool&&) noexcept = default;
  memory_pool& operator=(memory_pool&&) noexcept = default;
  ~memory_pool() = default;

 private:
  friend class detail::pool_resource;

  struct destroy {
    void operator()(poolshim_pool* pool) const noexcept { poolshim_pool_destroy(pool); }
  };

  std::size_t read(int (*statistic)(poolshim_pool*, std::size_t*)) const {
    std::size_t bytes = 0;
    detail::throw_on_failure(statistic(pool_.get(), &bytes), "reading a pool's size");
    return bytes;
  }

  std::unique_ptr<poolshim_pool, destroy> pool_;
};

}  // namespace poolshim
