// Gives back the memory that we hold when the program asks for that, or something needs it.
#pragma once

#include <chrono>
#include <functional>

#include "memory/memory_pool.hpp"
#include "memory/stream_pools.hpp"
#include "track/marker.hpp"

namespace poolshim {

// False if we hold no device memory.
bool holds_memory();

// Whether the context has no work, so that a real free will not wait.
bool is_quiet(const Context& context);

// Gives back the pool's idle memory down to `keep` bytes. Freeing a slab waits for its context, so
// unless the caller may wait, only those of a quiet one go.
enum class Waiting { forbidden, allowed };
void trim(MemoryPool& pool, std::size_t keep, Waiting waiting = Waiting::forbidden);

// Only the driver knows whether freeing a small block gives back its page. So before it is asked
// how much is free, those of an idle context go back, where that can be done without a wait.
void drop_small_cached(const Context& context);

// Looks for completed frees by every means that does not wait.
void poll_thoroughly(StreamPool& pool);

// Held while the decay gives memory back.
inline constinit Ranked<Rank::decay, std::timed_mutex> decay_lock;
inline constinit std::atomic<std::uint64_t> decay_passes{0};  // That have begun.

// The pools' idle memory beyond their release thresholds.
std::size_t kept_by_pools(int device);

// What we hold on the device that the driver's pool would have given back by now.
std::size_t yieldable_bytes(int device);

// Makes room for a request that has run out of memory, one round at a time.
class Relief {
 public:
  // `device` may be the host. `bytes` is 0 if the size is not known. `pool` is the one that is
  // asked, if it is ours.
  Relief(int device, std::size_t bytes, const PoolSettings* pool = nullptr)
      : device_(device), bytes_(bytes), pool_(pool) {}
  Relief(const Relief&) = delete;
  Relief& operator=(const Relief&) = delete;
  ~Relief();

  // True if the request is worth another try.
  bool make_room();
  // Whether idle memory had to stay, because freeing it would wait for the device.
  [[nodiscard]] bool is_held_up() const { return held_up_by_work_; }
  // Logs a warning.
  void explain_failure() const;

 private:
  using Clock = std::chrono::steady_clock;

  bool release_own();
  [[nodiscard]] bool is_at_limit() const;
  [[nodiscard]] bool could_fit(const StreamPools& pools) const;
  [[nodiscard]] bool can_free_at_once();

  int device_;
  std::size_t bytes_;
  const PoolSettings* pool_;
  int rounds_ = 0;
  bool more_expected_ = true;
  bool held_up_by_work_ = false;
  std::uint64_t decay_passes_ = 0;  // That the last try came after.
  std::vector<Marker> markers_;
  Clock::time_point start_ = Clock::now();
};

template <class Attempt>
CUresult retry_with_room(Relief relief, Attempt attempt) {
  CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
  while (result == CUDA_ERROR_OUT_OF_MEMORY && relief.make_room()) result = attempt();
  if (result == CUDA_ERROR_OUT_OF_MEMORY) relief.explain_failure();
  return result;
}

template <class Attempt>
CUresult with_room(int device, std::size_t bytes, const PoolSettings* pool, Attempt attempt) {
  const CUresult result = attempt();
  if (result != CUDA_ERROR_OUT_OF_MEMORY) [[likely]]
    return result;
  return retry_with_room(Relief(device, bytes, pool), attempt);
}

// For one of the driver's calls that takes memory on the current device. `bytes` is 0 where only
// the driver can work the size out.
template <class Attempt>
CUresult retry_on_oom(std::size_t bytes, Attempt attempt) {
  const CUresult result = attempt();
  CUdevice device = 0;
  if (result != CUDA_ERROR_OUT_OF_MEMORY || !holds_memory() ||
      below.ctx_get_device(&device) != CUDA_SUCCESS) {
    return result;
  }
  return retry_with_room(Relief(device, bytes), attempt);
}

// Whether the current device may lack the room, while we hold memory.
bool is_short_of(std::size_t bytes, CUdevice* device);
CUresult attempt_after_relief(int device, std::size_t bytes,
                              const std::function<CUresult()>& attempt);

// For cuMemAlloc and the arrays, which wait for the device before they fail if a graph has run and
// been destroyed. So when memory is short, room is made before the driver is asked.
template <class Made, class Attempt>
CUresult allocate_with_room(Made* made, std::size_t bytes, Attempt attempt) {
  CUdevice device = 0;
  if (made == nullptr || !is_short_of(bytes, &device)) return retry_on_oom(bytes, attempt);
  *made = {};
  return attempt_after_relief(device, bytes, attempt);
}

}  // namespace poolshim
