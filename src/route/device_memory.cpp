// The driver's synchronous allocation calls, which our idle memory yields to, cuMemFree, and peer
// access.
#include "driver/sizes.hpp"
#include "graph/graph_memory.hpp"
#include "memory/owner.hpp"
#include "memory/peer_access.hpp"
#include "memory/pressure.hpp"
#include "memory/whole_blocks.hpp"
#include "route/hooks.hpp"
#include "track/captures.hpp"
#include "track/contexts.hpp"

namespace poolshim::route {
namespace {

constexpr auto allocate_unsized = [](auto next, auto... arguments) {
  return retry_on_oom(0, [&] { return next(arguments...); });
};

constexpr auto mem_alloc = [](auto next, CUdeviceptr* address, std::size_t bytes) {
  return allocate_with_room(address, bytes, [&] { return next(address, bytes); });
};

constexpr auto mem_alloc_pitch = [](auto next, CUdeviceptr* address, std::size_t* pitch,
                                    std::size_t width, std::size_t height, unsigned element_size) {
  return allocate_with_room(address, pitched_bytes(width, height),
                            [&] { return next(address, pitch, width, height, element_size); });
};

constexpr auto array_create = [](auto next, auto* array, const auto* shape, auto... levels) {
  return allocate_with_room(array, shape != nullptr ? array_bytes(*shape, levels...) : 0,
                            [&] { return next(array, shape, levels...); });
};

constexpr auto mem_create = [](auto next, CUmemGenericAllocationHandle* handle, std::size_t bytes,
                               const CUmemAllocationProp* properties, unsigned long long flags) {
  const auto attempt = [&] { return next(handle, bytes, properties, flags); };
  const auto device = properties != nullptr ? device_at(properties->location) : std::nullopt;
  return device ? with_room(*device, bytes, nullptr, attempt) : attempt();
};

constexpr auto mem_free = [](auto next, CUdeviceptr address) {
  if (Block* block = claim_block(address)) {
    if (const CUresult result = obey_open_captures(nullptr)) {
      block->live.store(block->address, std::memory_order_release);
      return result;
    }
    block->pool->shared_from_this()->free_now(block);
    return CUDA_SUCCESS;
  }
  const Owner owner = owner_of(address, Search::without_pinned_cache);
  if (owner.is_lost) {
    return lost::free(address, [] {
      if (const NoCapture no_capture; no_capture) below.ctx_synchronize();
    });
  }
  if (owner.is_pooled()) {
    const CUresult result = obey_open_captures(nullptr);
    return result != CUDA_SUCCESS ? result : graph::free(address, nullptr);
  }
  if (owner.kind == Owner::Kind::deferred_free || owner.kind == Owner::Kind::mapping) {
    return refuse_free();
  }
  return owner.kind == Owner::Kind::whole ? whole::free(address) : next(address);
};

constexpr auto mem_get_info = [](auto next, std::size_t* free, std::size_t* total) {
  std::shared_ptr<Context> context;
  if (free == nullptr || !holds_memory() || find_current_context(&context) != CUDA_SUCCESS) {
    return next(free, total);
  }
  drop_small_cached(*context);
  if (const CUresult result = next(free, total)) return result;
  *free += yieldable_bytes(context->device);
  if (total != nullptr) *free = std::min(*free, *total);
  return CUDA_SUCCESS;
};

constexpr auto enable_peer = [](auto next, CUcontext peer, unsigned flags) {
  const auto call = [&] { return next(peer, flags); };
  return flags != 0 ? call() : switch_peer_access(peer, true, call);
};

constexpr auto disable_peer = [](auto next, CUcontext peer) {
  return switch_peer_access(peer, false, [&] { return next(peer); });
};

}  // namespace

void hook_device_memory(Driver& table) {
  wrap<&D::mem_alloc>(table, mem_alloc);
  wrap<&D::mem_create>(table, mem_create);
  wrap<&D::mem_alloc_pitch>(table, mem_alloc_pitch);
  wrap<&D::array_create, &D::array_3d_create, &D::mipmapped_array_create>(table, array_create);
  wrap<&D::graph_upload, &D::mem_alloc_managed>(table, allocate_unsized);
  wrap<&D::mem_free>(table, mem_free);
  wrap<&D::mem_get_info>(table, mem_get_info);
  wrap<&D::ctx_enable_peer_access>(table, enable_peer);
  wrap<&D::ctx_disable_peer_access>(table, disable_peer);
}

}  // namespace poolshim::route
