// The driver's synchronous allocation calls, which our idle memory yields to, and cuMemFree.
#include "graph/graph_memory.hpp"
#include "pool/ranges.hpp"
#include "route/deferred_frees.hpp"
#include "route/hooks.hpp"
#include "route/lost_blocks.hpp"
#include "route/pressure.hpp"
#include "route/streams.hpp"
#include "route/whole_blocks.hpp"

namespace poolshim::route {
namespace {

bool holds_memory() { return has_stream_pools() || deferred::any(); }

// `bytes` is 0 where only the driver can work the size out.
template <class Attempt>
CUresult yielding(std::size_t bytes, Attempt attempt) {
  const CUresult result = attempt();
  CUdevice device = 0;
  if (result != CUDA_ERROR_OUT_OF_MEMORY || !holds_memory() ||
      below.ctx_get_device(&device) != CUDA_SUCCESS) {
    return result;
  }
  return retry_with_room(Relief(device, bytes), attempt);
}

template <auto Slot, class... Arguments>
CUresult yielding_unsized(Arguments... arguments) {
  return yielding(0, [&] { return (below.*Slot)(arguments...); });
}

CUresult mem_alloc(CUdeviceptr* address, std::size_t bytes) {
  return yielding(bytes, [&] { return below.mem_alloc(address, bytes); });
}

CUresult mem_create(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                    const CUmemAllocationProp* properties, unsigned long long flags) {
  const auto attempt = [&] { return below.mem_create(handle, bytes, properties, flags); };
  if (properties == nullptr || properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    return attempt();
  }
  return with_room(properties->location.id, bytes, nullptr, attempt);
}

CUresult mem_free(CUdeviceptr address) {
  if (lost::accept_free(address)) return CUDA_SUCCESS;
  if (Block* block = address_map.claim(address)) {
    block->pool->shared_from_this()->free_now(block);
    return CUDA_SUCCESS;
  }
  if (ranges::owner_of(address).pool != nullptr) return graph::free(address, nullptr);
  if (deferred::contains(address)) return CUDA_ERROR_INVALID_VALUE;
  return whole::free(address);
}

CUresult mem_get_info(std::size_t* free, std::size_t* total) {
  const CUresult result = below.mem_get_info(free, total);
  CUdevice device = 0;
  if (result == CUDA_SUCCESS && free != nullptr && holds_memory() &&
      below.ctx_get_device(&device) == CUDA_SUCCESS) {
    *free += yieldable_bytes(device);
    if (total != nullptr) *free = std::min(*free, *total);
  }
  return result;
}

template <auto... Slots>
void yield_to(Driver& table) {
  (wrap(table.*Slots, yielding_unsized<Slots>), ...);
}

}  // namespace

void hook_device_memory(Driver& table) {
  wrap(table.mem_alloc, mem_alloc);
  wrap(table.mem_create, mem_create);
  yield_to<&Driver::mem_alloc_pitch, &Driver::mem_alloc_managed, &Driver::array_create,
           &Driver::array_3d_create, &Driver::mipmapped_array_create>(table);
  wrap(table.mem_free, mem_free);
  wrap(table.mem_get_info, mem_get_info);
}

}  // namespace poolshim::route
