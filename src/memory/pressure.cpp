#include "memory/pressure.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <thread>

#include "graph/graph_memory.hpp"
#include "memory/caches.hpp"
#include "memory/deferred_frees.hpp"
#include "pool/backing.hpp"
#include "track/captures.hpp"
#include "track/marking.hpp"
#include "track/streams.hpp"

namespace poolshim {
void poll_thoroughly(StreamPool& pool) {
  pool.poll();
  if (const NoCapture quiet; quiet) pool.poll_streams();
  pool.split_completed();
}

bool holds_memory() {
  return has_stream_pools() || deferred::any() || !malloc_cache().is_empty() || decay_passes > 0;
}

bool is_quiet(const Context& context) {
  // A primary context and its green ones share their memory, and a free waits for them all.
  const NoCapture no_capture;
  return no_capture && have_no_work([&](const Context& each) {
           return &each == &context || (each.device == context.device &&
                                        (is_green(each.handle) || is_green(context.handle)));
         });
}

void trim(MemoryPool& pool, std::size_t keep, Waiting waiting) {
  for (const auto& part : pool.stream_pools()) {
    const std::size_t elsewhere = minus(pool.settings().reserved, part->reserved());
    poll_thoroughly(*part);
    if (part->context() == nullptr || waiting == Waiting::allowed || is_quiet(*part->context())) {
      part->release(minus(keep, elsewhere), StreamPool::Keep::at_least);
    }
  }
}

void drop_small_cached(const Context& context) {
  const int device = context.device;
  if (cached_bytes(device) > malloc_cache().releasable_bytes(device) && is_quiet(context)) {
    shrink_cache_without_waiting(device, 0, &context, device_page);
  }
}

std::size_t kept_by_pools(int device) {
  if (!has_stream_pools()) return 0;
  std::size_t bytes = 0;
  const auto pools = stream_pools();
  for (const auto& pool : *pools) {
    const std::size_t excess = minus(pool->reserved(), pool->threshold());
    if (pool->settings().device == device && excess > 0) {
      bytes += std::min(excess, pool->releasable());
    }
  }
  return bytes;
}

std::size_t yieldable_bytes(int device) {
  return deferred::releasable_bytes(device) + malloc_cache().releasable_bytes(device) +
         kept_by_pools(device);
}

// Then only the pool's own memory can help.
bool Relief::is_at_limit() const {
  return pool_ != nullptr && pool_->has_max_size && pool_->room() < round_up(bytes_, chunk_size);
}

// Releasing can wait for the device, and costs the next requests time. Not for a lost cause.
bool Relief::could_fit(const StreamPools& pools) const {
  const bool graphs_may_return = graph::expects_progress();
  std::size_t spare = is_at_limit() ? 0 : deferred::bytes(device_) + cached_bytes(device_);
  for (const auto& pool : pools) {
    const bool returning = graphs_may_return && pool->settings().handle == nullptr;
    spare += minus(pool->reserved(), returning ? 0 : pool->usage().used);
  }
  return spare > 0 &&
         minus(bytes_, spare) <= (is_at_limit() ? pool_->room() : free_memory(device_));
}

// While a capture is open no stream may be asked, so the free has to take its chance.
bool Relief::can_free_at_once() {
  const auto counts = [&](const Context& context) {
    return device_ == host_ordinal || context.device == device_;
  };
  if (const NoCapture no_capture; !no_capture || have_no_work(counts)) return true;

  // A device that other threads keep fed is never idle. But if it still finishes all that it is
  // given, a second after this thread stopped, then it is not waiting for this thread.
  if (Clock::now() - start_ < std::chrono::seconds(1)) return false;
  if (!markers_.empty()) return std::ranges::all_of(markers_, &Marker::has_passed);
  std::shared_ptr<Context> current;
  if (can_mark_contexts() && find_current_context(&current) == CUDA_SUCCESS &&
      mark_all_contexts(current, &markers_) != CUDA_SUCCESS) {
    markers_.clear();
  }
  return false;
}

Relief::~Relief() {
  for (Marker& marker : markers_) marker.discard();
}

bool Relief::make_room() {
  if (release_own()) return true;
  // The decay may have had memory in its hands, off our books and not yet the driver's.
  if (decay_passes == decay_passes_ || Clock::now() - start_ > 2 * patience) return false;
  const std::unique_lock pass(decay_lock, std::chrono::system_clock::now() + patience);
  decay_passes_ = decay_passes;
  return true;
}

bool Relief::release_own() {
  // The device's work is polled for a while, never waited for: it may be waiting for the very
  // thread that asks.
  constexpr std::chrono::microseconds longest_pause{2000};
  if (!more_expected_ || (pool_ != nullptr && bytes_ > pool_->limit)) return false;
  if (rounds_++ > 0) {
    const auto waited = Clock::now() - start_;
    if (waited > patience) return false;
    std::this_thread::sleep_for(std::min<Clock::duration>(waited / 4, longest_pause));
  }

  const RelaxedCapture relaxed;
  graph::collect();
  const bool own_only = is_at_limit();
  StreamPools pools = *stream_pools();
  std::erase_if(pools, [&](const auto& pool) {
    return own_only ? &pool->settings() != pool_ : pool->settings().device != device_;
  });
  if (!could_fit(pools)) return false;

  // Looked at first, so that a try follows whatever completes from here on.
  more_expected_ = !own_only && graph::expects_progress();
  for (const auto& pool : pools) {
    const bool may_wait = &pool->settings() != pool_ || pool_->reuse_by_waiting;
    more_expected_ = more_expected_ || (may_wait && pool->expects_progress());
  }
  graph::collect();
  const bool can_free = can_free_at_once();
  held_up_by_work_ = false;
  for (const auto& pool : pools) {
    poll_thoroughly(*pool);
    if (can_free || pool->context() == nullptr) {
      pool->release(0, StreamPool::Keep::about);
    } else if (pool->releasable() > 0) {
      held_up_by_work_ = true;
    }
  }
  if (!own_only) {
    if (can_free) {
      deferred::release_on(device_);
      shrink_cache(device_, 0);
    } else {
      shrink_cache_without_waiting(device_, 0);
    }
    held_up_by_work_ = held_up_by_work_ || cached_bytes(device_) + deferred::bytes(device_) > 0;
  }
  more_expected_ = more_expected_ || held_up_by_work_;
  drop_finished_pools();
  return true;
}

bool is_short_of(std::size_t bytes, CUdevice* device) {
  // Asking what is free takes as long as a small allocation, so it is asked once for each page's
  // worth. The margin covers those that were not asked about, and the driver's page tables.
  constexpr std::size_t margin = 3 * device_page;
  static constinit std::atomic<std::size_t> requested{0};
  const std::size_t counted = std::min(bytes, device_page);
  const bool is_due = requested.fetch_add(counted) % device_page + counted >= device_page;
  // During a capture it is making room that would wait.
  return is_due && holds_memory() && !is_any_capture_open() &&
         below.ctx_get_device(device) == CUDA_SUCCESS &&
         bytes > minus(free_memory(*device), margin);
}

CUresult attempt_after_relief(int device, std::size_t bytes,
                              const std::function<CUresult()>& attempt) {
  Relief relief(device, bytes);
  CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
  while (result == CUDA_ERROR_OUT_OF_MEMORY && relief.make_room()) {
    if (bytes <= free_memory(device)) result = attempt();
  }
  // Unless we are the cause, the driver has the last word. It may have memory of its own to spare.
  if (result == CUDA_ERROR_OUT_OF_MEMORY) result = relief.is_held_up() ? lack_of_room() : attempt();
  if (result == CUDA_ERROR_OUT_OF_MEMORY) relief.explain_failure();
  return result;
}

void Relief::explain_failure() const {
  // Pinned allocations explain themselves.
  if (pool_ == nullptr && device_ == host_ordinal) return;
  PoolUsage total = malloc_cache().usage_by_device()[device_];
  std::size_t hole = 0;
  for (const auto pools = stream_pools(); const auto& pool : *pools) {
    if (pool->settings().device != device_) continue;
    total += pool->usage();
    hole = std::max(hole, pool->largest_idle_block());
  }
  if (pool_ == nullptr && total.reserved == 0) return;
  const std::size_t idle = minus(total.reserved, total.used);
  const char* advice = "no option would help, since the memory is in use";
  if (held_up_by_work_) {
    advice =
        "the driver frees idle memory only on an idle device, and the device stayed busy; "
        "synchronise it first, or lower POOLSHIM_RETAIN and POOLSHIM_PINNED_RETAIN";
  } else if (is_at_limit()) {
    advice = "the pool is at its maxSize, so raise that";
  } else if (more_expected_ && rounds_ > 1) {
    advice = "frees are still queued behind unfinished work; synchronise first";
  } else if (bytes_ > 0 && idle >= bytes_) {
    advice = "live blocks split up the idle memory; POOLSHIM_ASYNC=sync avoids that, but is slow";
  } else if (device_ == host_ordinal ? options().emulation.pinned : options().emulation.memory) {
    advice = "raise the limit in POOLSHIM_EMULATE";
  } else if (const Profile* card = options().emulation.profile;
             device_ != host_ordinal && card != nullptr && card->is_card()) {
    advice = "the emulated card has no more; memory= in POOLSHIM_EMULATE changes its size";
  }
  const auto mib = [](std::size_t bytes) { return static_cast<double>(bytes) / (1 << 20); };
  log::warning(
      {},
      fmt::format("out of memory on {}{}: poolshim has {:.1f} MiB reserved, {:.1f} used and {:.1f} "
                  "idle, and the largest hole is {:.1f} MiB; {}",
                  device_ == host_ordinal ? "the host" : fmt::format("device {}", device_),
                  bytes_ > 0 ? fmt::format(" for {} bytes", bytes_) : "", mib(total.reserved),
                  mib(total.used), mib(idle), mib(hole), advice),
      advice);
}

}  // namespace poolshim
