#include "memory/caches.hpp"

#include <thread>

#include "cache/pinning.hpp"
#include "config/options.hpp"
#include "memory/stream_pools.hpp"
#include "system/immortal.hpp"
#include "system/resources.hpp"
#include "track/captures.hpp"
#include "track/contexts.hpp"

namespace poolshim {
namespace {

struct Caches {
  cache::AllocationCache pinned;
  cache::AllocationCache device;
};

template <class Free>
void free_all(const cache::Allocations& allocations, Free free) {
  for (const cache::Allocation& allocation : allocations) {
    const std::shared_lock alive(allocation.context->life);
    if (allocation.context->dead) {
      cache::unmap_if_registered(allocation);
    } else {
      call_in(*allocation.context, [&] { return free(allocation); });
    }
  }
}

CUresult free_on_device(const cache::Allocation& allocation) {
  return below.mem_free(allocation.base);
}

bool has_async_free(int device) {
  return attribute_of(device, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) != 0;
}

// The context must be current.
void keep_as_release_stream(Context& context, CUstream stream) {
  if (CUstream none = nullptr; !context.release_stream.compare_exchange_strong(none, stream)) {
    below.stream_destroy(stream);
  }
}

// Unlike cuMemFree, an async free waits for no other stream. It takes effect at a synchronisation.
// The blocks that the driver will not free in this way go back into the cache, and make it false.
bool free_on_own_stream(const cache::Allocations& allocations, Context& context) {
  const std::shared_lock alive(context.life);
  bool frees_all = true;
  if (context.dead) return true;
  call_in(context, [&] {
    // Borrowed, so that the synchronisation covers no other thread's frees.
    CUstream stream = context.release_stream.exchange(nullptr);
    for (const cache::Allocation& allocation : allocations) {
      if (stream == nullptr || below.mem_free_async(allocation.base, stream) != CUDA_SUCCESS) {
        malloc_cache().add_idle(allocation);
        frees_all = false;
      }
    }
    if (stream == nullptr) return CUDA_SUCCESS;
    // The stream may share a hardware queue with a busy one.
    const auto deadline = std::chrono::steady_clock::now() + patience;
    CUresult result = CUDA_SUCCESS;
    while ((result = below.stream_query(stream)) == CUDA_ERROR_NOT_READY &&
           std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
    }
    if (result == CUDA_SUCCESS) below.stream_synchronize(stream);
    keep_as_release_stream(context, stream);
    return result;
  });
  return frees_all;
}

std::vector<log::Usage> summarise_caches() {
  std::vector<log::Usage> summary;
  for (const auto& [device, usage] : pinned_cache().usage_by_device()) {
    summary.push_back(summary_of(device, log::Feature::pinned, usage));
  }
  for (const auto& [device, usage] : malloc_cache().usage_by_device()) {
    summary.push_back(summary_of(device, log::Feature::malloc, usage));
  }
  return summary;
}

}  // namespace

cache::AllocationCache& pinned_cache() { return immortal<Caches>().pinned; }

cache::AllocationCache& malloc_cache() { return immortal<Caches>().device; }

void shrink_cache(int device, std::size_t keep, const Context* only) {
  free_all(cache_of(device).evict(device, keep, only),
           device == host_ordinal ? cache::unpin : free_on_device);
}

void prepare_release_stream(Context& context) {
  if (context.release_stream != nullptr || !has_async_free(context.device)) return;
  const RelaxedCapture relaxed;
  if (CUstream made = nullptr; below.stream_create(&made, CU_STREAM_NON_BLOCKING) == CUDA_SUCCESS) {
    keep_as_release_stream(context, made);
  }
}

bool shrink_cache_without_waiting(int device, std::size_t keep, const Context* only,
                                  std::size_t smaller_than) {
  if (device == host_ordinal || !has_async_free(device)) return false;
  std::map<std::shared_ptr<Context>, cache::Allocations> by_context;
  for (const auto& each : malloc_cache().evict(device, keep, only, smaller_than)) {
    by_context[each.context].push_back(each);
  }
  bool frees_all = true;
  for (const auto& [context, blocks] : by_context)
    frees_all &= free_on_own_stream(blocks, *context);
  return frees_all;
}

std::size_t idle_budget(int device) {
  if (device == host_ordinal) {
    static const std::size_t budget = options().pinned_retain.of(host_memory());
    return budget;
  }
  // The query is slow, and a thread nearly always asks about one device.
  static constinit thread_local std::pair<int, std::size_t> last{host_ordinal, 0};
  std::size_t memory = 0;
  if (last.first != device && below.device_total_mem(&memory, device) == CUDA_SUCCESS) {
    last = {device, options().retain.of(memory)};
  }
  return last.first == device ? last.second : 0;
}

std::shared_ptr<Context> context_for_caching() {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  std::shared_ptr<Context> context;
  const bool usable = !is_any_capture_open() &&
                      below.stream_is_capturing(CU_STREAM_LEGACY, &status) == CUDA_SUCCESS &&
                      find_current_context(&context) == CUDA_SUCCESS && !is_green(context->handle);
  return usable ? context : nullptr;
}

bool wait_as_a_free_would(const cache::Allocation& allocation) {
  CUcontext current = nullptr;
  below.ctx_get_current(&current);
  if (current != allocation.context->handle || has_several_contexts()) {
    return false;
  }
  // Synchronising a context invalidates its captures, in any mode.
  const NoCapture no_capture;
  return no_capture && below.ctx_synchronize() == CUDA_SUCCESS;
}

CUresult free_past_cache(Address address, const std::function<CUresult()>& free) {
  using Claim = cache::AllocationCache::Claim;
  cache::Allocation allocation;
  const Claim claim = malloc_cache().claim(address, &allocation);
  if (claim == Claim::invalid) return CUDA_ERROR_INVALID_VALUE;
  return claim == Claim::foreign ? free() : malloc_cache().remove(address, free);
}

void forget_cached(const Context& context) {
  for (const auto& allocation : pinned_cache().forget(context)) {
    cache::unmap_if_registered(allocation);
  }
  malloc_cache().forget(context);
}

void add_caches_to_summary() {
  static constinit std::atomic<bool> added{false};
  if (!added.exchange(true)) log::add_summary_source(summarise_caches);
}

}  // namespace poolshim
