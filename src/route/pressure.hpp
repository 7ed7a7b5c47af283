// When memory that we hold goes back to the driver: past a threshold, and when something needs it.
#pragma once

#include <chrono>

#include "route/pools.hpp"

namespace poolshim::route {

// Looks for completed frees by every means that does not wait.
void poll_thoroughly(StreamPool& pool);

// Whether no stream that we know of in the context has work, so that freeing a slab will not wait.
bool is_quiet(Context& context);

// After a synchronisation: applies release thresholds and POOLSHIM_RETAIN. Slabs go back only if
// their whole context, `synchronised`, was waited for.
void release_excess(const Context* synchronised);

// What we hold on the device that the driver's pool would have given back by now.
std::size_t yieldable_bytes(int device);

// Makes room for a request that has run out of memory, one round at a time.
class Relief {
 public:
  // `bytes` is 0 if the size is not known. `pool` is the one that is asked, if it is ours.
  Relief(int device, std::size_t bytes, const PoolSettings* pool = nullptr)
      : device_(device), bytes_(bytes), pool_(pool) {}

  // True if the request is worth another try.
  bool make_room();

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] bool is_at_limit() const;
  [[nodiscard]] bool could_fit(const StreamPools& pools) const;

  int device_;
  std::size_t bytes_;
  const PoolSettings* pool_;
  int rounds_ = 0;
  bool more_expected_ = true;
  Clock::time_point start_ = Clock::now();
};

template <class Attempt>
CUresult retry_with_room(Relief relief, Attempt attempt) {
  CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
  while (result == CUDA_ERROR_OUT_OF_MEMORY && relief.make_room()) result = attempt();
  return result;
}

template <class Attempt>
CUresult with_room(int device, std::size_t bytes, const PoolSettings* pool, Attempt attempt) {
  const CUresult result = attempt();
  if (result != CUDA_ERROR_OUT_OF_MEMORY) [[likely]]
    return result;
  return retry_with_room(Relief(device, bytes, pool), attempt);
}

}  // namespace poolshim::route
