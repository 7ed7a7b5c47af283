// The two caches of whole allocations: cudaMallocHost's and cudaMalloc's. Thread-safe.
#pragma once

#include <chrono>

#include "cache/allocation_cache.hpp"

namespace poolshim {

// How long a request that has run out of memory lets the device work towards making room.
inline constexpr std::chrono::seconds patience{10};

cache::AllocationCache& pinned_cache();
cache::AllocationCache& malloc_cache();

// Where a `device` is asked for below, the host's stands for the pinned cache.
static_assert(host_ordinal == cache::AllocationCache::any_device);
inline cache::AllocationCache& cache_of(int device) {
  return device == host_ordinal ? pinned_cache() : malloc_cache();
}

// Really frees idle blocks down to `keep` bytes. That waits for their contexts; `only` is one that
// has just been waited for.
void shrink_cache(int device, std::size_t keep, const Context* only = nullptr);
// The same with no wait. False if the driver has no way to, or another thread is at it.
bool shrink_cache_without_waiting(int device, std::size_t keep, const Context* only = nullptr,
                                  std::size_t smaller_than = SIZE_MAX);
// Makes the stream that this needs, in the current context. Making a stream can wait for the
// device, so it is done in the program's free, which waits anyway.
void prepare_release_stream(Context& context);
inline std::size_t cached_bytes(int device) { return cache_of(device).idle_bytes(device); }

// The most idle memory that is kept, by the caches and the pools together.
std::size_t idle_budget(int device);

// The context in which a synchronous allocation may be served from a cache. Null if the driver has
// something to say: no context, a sticky error, an open capture.
std::shared_ptr<Context> context_for_caching();

// Waits as the driver's free would. False if that cannot be reproduced, and the block must really
// be freed.
bool wait_as_a_free_would(const cache::Allocation& allocation);

// For a free that does not wait: `free` gets the block, if it is one of cuMemAlloc's cache.
CUresult free_past_cache(Address address, const std::function<CUresult()>& free);

// After the context's end.
void forget_cached(const Context& context);

void add_caches_to_summary();

}  // namespace poolshim
