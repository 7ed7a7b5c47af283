// cuMemAlloc and its frees, over the cache of whole allocations.
#include "memory/caches.hpp"
#include "memory/owner.hpp"
#include "memory/retention.hpp"
#include "route/hooks.hpp"
#include "track/captures.hpp"

namespace poolshim::route {
namespace {

// The driver rounds in the same way, so the cache costs no memory.
std::size_t device_size_class(std::size_t bytes) {
  return round_up(bytes, has_own_pages(bytes) ? device_page : block_alignment);
}

constexpr auto alloc_natively = [](auto next, CUdeviceptr* address, std::size_t bytes) {
  CUdevice device = 0;
  if (below.ctx_get_device(&device) == CUDA_SUCCESS) {
    announce(device, log::Feature::malloc, "native", why_native());
  }
  return next(address, bytes);
};

constexpr auto alloc_from_cache = [](auto next, CUdeviceptr* address, std::size_t bytes) {
  const bool is_plain = address != nullptr && bytes > 0 && bytes < FreeList::size_limit;
  const std::shared_ptr<Context> context = is_plain ? context_for_caching() : nullptr;
  if (context == nullptr) return next(address, bytes);

  const std::size_t size = device_size_class(bytes);
  if (const Address kept = malloc_cache().reuse(*context, 0, size, bytes)) {
    *address = kept;
    return CUDA_SUCCESS;
  }
  announce(context->device, log::Feature::malloc, "cache", "freed blocks are kept for reuse");
  add_caches_to_summary();
  before_cache_miss(context->device, *context, size);
  const CUresult result = next(address, size);
  if (result == CUDA_SUCCESS) malloc_cache().add({context, 0, size, *address, *address}, bytes);
  return result;
};

bool keep_on_device(const cache::Allocation& allocation) {
  const int device = allocation.context->device;
  if (!allocation.may_be_reused() || allocation.size > idle_budget(device)) return false;
  if (!wait_as_a_free_would(allocation)) return false;
  prepare_release_stream(*allocation.context);
  malloc_cache().keep(allocation.address);
  after_cached_free(device, *allocation.context);
  return true;
}

constexpr auto free_to_cache = [](auto next, CUdeviceptr address) {
  using Claim = cache::AllocationCache::Claim;
  cache::Allocation allocation;
  const Claim claim =
      is_lost(address) ? Claim::foreign : malloc_cache().claim(address, &allocation);
  if (claim == Claim::foreign) return next(address);
  if (claim == Claim::invalid) return refuse_free();
  if (keep_on_device(allocation)) return CUDA_SUCCESS;
  return malloc_cache().remove(address, [&] { return next(address); });
};

}  // namespace

void hook_malloc(Driver& table) {
  if (options().malloc == MallocChoice::native) {
    if (options().log_level >= LogLevel::decision) wrap<&D::mem_alloc>(table, alloc_natively);
    return;
  }
  wrap<&D::mem_alloc>(table, alloc_from_cache);
  wrap<&D::mem_free>(table, free_to_cache);
  // Our own pools' async free looks here itself, after its fast path.
  if (options().async != AsyncChoice::native) return;
  wrap<&D::mem_free_async>(table, [](auto next, CUdeviceptr address, CUstream stream) {
    return free_past_cache(address, [&] { return next(address, stream); });
  });
}

}  // namespace poolshim::route
