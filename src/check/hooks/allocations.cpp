// The calls that begin and end a block's life.
#include <fmt/format.h>

#include <bit>
#include <tuple>
#include <utility>

#include "check/check.hpp"
#include "check/guards.hpp"
#include "driver/sizes.hpp"
#include "log/call_name.hpp"
#include "track/captures.hpp"
#include "track/contexts.hpp"

namespace poolshim::check {
namespace {

CUdeviceptr as_address(auto pointer) { return std::bit_cast<CUdeviceptr>(pointer); }

std::shared_ptr<Context> current_context() {
  std::shared_ptr<Context> context;
  return find_current_context(&context) == CUDA_SUCCESS ? context : nullptr;
}

// Notes a block that `result` says was made, or who holds the memory if there was none left.
CUresult note_allocation(CUresult result, std::string_view call, Block block,
                         const Stream* stream = nullptr) {
  if (block.context == nullptr) block.context = current_context();
  if (block.bytes == 0 || (block.context == nullptr && block.dies_with_context)) return result;
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_OUT_OF_MEMORY) return result;
  const auto state = checker();
  block.share.site = state->sites.here();
  if (result != CUDA_SUCCESS) return state->blocks.holders.log_shortage(block.share), result;
  block.allocation =
      stream != nullptr && options().check ? state->begin(call, *stream) : Deed{call};
  block.allocation.site = block.share.site;
  state->blocks.add(std::move(block));
  return result;
}

Block on_current_device(CUresult result, const CUdeviceptr* address, std::size_t bytes) {
  CUdevice device = 0;
  below.ctx_get_device(&device);
  return {
      result == CUDA_SUCCESS && address != nullptr ? *address : 0, bytes, {nullptr, device, bytes}};
}

// A pool may be on another device than the current one, or on the host.
void ask_where(Block& block) {
  unsigned type = 0;
  unsigned is_managed = 0;
  std::array asked{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  std::array<void*, asked.size()> answers{&type, &is_managed, &block.share.device};
  lower.pointer_get_attributes(asked.size(), asked.data(), answers.data(), block.address);
  if (type == CU_MEMORYTYPE_HOST) block.share.device = log::no_device;
  block.is_on_host = type != CU_MEMORYTYPE_DEVICE || is_managed != 0;
  block.is_opaque = block.is_on_host && type != CU_MEMORYTYPE_HOST;
  block.dies_with_context = false;
}

bool wants_guard(const CUdeviceptr* address, std::size_t bytes) {
  return options().check && address != nullptr && bytes > 0 && bytes < SIZE_MAX - guard_bytes;
}

// Guards would take room that a program has measured out for its blocks.
constinit std::atomic<bool> has_limited_pool{false};

constexpr auto create_pool = [](auto next, CUmemoryPool* pool, const CUmemPoolProps* properties) {
  if (properties != nullptr && NewerPoolProps::of(*properties).max_size != 0)
    has_limited_pool = true;
  return next(pool, properties);
};

// What would fit without a guard or the quarantine must not fail for them.
constexpr auto allocate_in_stream = [](auto next, CUdeviceptr* address, std::size_t bytes,
                                       auto... pool_and_stream) {
  const std::optional<Stream> stream = running(std::get<CUstream>(std::tuple(pool_and_stream...)));
  if (!stream) return next(address, bytes, pool_and_stream...);
  bool is_padded = wants_guard(address, bytes) && !has_limited_pool;
  CUresult result = next(address, bytes + (is_padded ? guard_bytes : 0), pool_and_stream...);
  if (result == CUDA_ERROR_OUT_OF_MEMORY && std::exchange(is_padded, false)) {
    empty_quarantine(*stream);
    result = next(address, bytes, pool_and_stream...);
  }
  Block block = on_current_device(result, address, bytes);
  block.context = stream->context;
  if (block.address != 0) ask_where(block);
  if (block.address != 0 && is_padded && !block.is_on_host &&
      block.share.device == stream->context->device) {
    block.has_guard = below.memset_8_async(block.address, poison, bytes + guard_bytes,
                                           stream->handle) == CUDA_SUCCESS;
  }
  return note_allocation(result, log::name_of(next), std::move(block), &*stream);
};

constexpr auto allocate_now = [](auto next, CUdeviceptr* address, std::size_t bytes) {
  const bool has_guard = wants_guard(address, bytes) && can_poison_now(bytes) &&
                         next(address, bytes + guard_bytes) == CUDA_SUCCESS &&
                         poison_now(*address, bytes);
  const CUresult result = has_guard ? CUDA_SUCCESS : next(address, bytes);
  Block block = on_current_device(result, address, bytes);
  block.has_guard = has_guard;
  return note_allocation(result, log::name_of(next), std::move(block));
};

constexpr auto allocate_pitched = [](auto next, CUdeviceptr* address, std::size_t* pitch,
                                     std::size_t width, std::size_t height, unsigned element) {
  const CUresult result = next(address, pitch, width, height, element);
  const std::size_t bytes = product(result == CUDA_SUCCESS ? *pitch : width, height);
  return note_allocation(result, log::name_of(next), on_current_device(result, address, bytes));
};

constexpr auto allocate_managed = [](auto next, CUdeviceptr* address, std::size_t bytes,
                                     unsigned flags) {
  const CUresult result = next(address, bytes, flags);
  Block block = on_current_device(result, address, bytes);
  block.is_on_host = block.is_opaque = true;
  return note_allocation(result, log::name_of(next), std::move(block));
};

constexpr auto allocate_pinned = [](auto next, void** pointer, std::size_t bytes, auto... flags) {
  const CUresult result = next(pointer, bytes, flags...);
  return note_allocation(result, log::name_of(next),
                         {.address = result == CUDA_SUCCESS ? as_address(*pointer) : 0,
                          .bytes = bytes,
                          .share = {nullptr, log::no_device, bytes},
                          .is_on_host = true,
                          .is_opaque = (((flags & CU_MEMHOSTALLOC_WRITECOMBINED) != 0) || ...)});
};

// The program owns this memory, so it is not counted, and it may unmap it while it is registered.
constexpr auto register_host = [](auto next, void* pointer, std::size_t bytes, unsigned flags) {
  const bool is_plain =
      (flags & ~(CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP)) == 0;
  return note_allocation(
      next(pointer, bytes, flags), log::name_of(next),
      {.address = as_address(pointer), .bytes = bytes, .is_on_host = true, .is_opaque = !is_plain});
};

constexpr auto map_handle = [](auto next, CUdeviceptr address, std::size_t bytes,
                               std::size_t offset, auto handle, auto flags) {
  if (const CUresult result = next(address, bytes, offset, handle, flags)) return result;
  CUmemAllocationProp properties{};
  const bool is_on_host =
      lower.mem_get_allocation_properties(&properties, handle) == CUDA_SUCCESS &&
      !device_at(properties.location);
  Block block{.address = address,
              .bytes = bytes,
              .share = {nullptr, device_at(properties.location).value_or(log::no_device), bytes},
              .dies_with_context = false,
              .is_on_host = is_on_host,
              .is_opaque = true};
  return note_allocation(CUDA_SUCCESS, log::name_of(next), std::move(block));
};

constexpr auto create_handle = [](auto next, auto* handle, std::size_t bytes, auto... rest) {
  const CUresult result = next(handle, bytes, rest...);
  if (result != CUDA_ERROR_OUT_OF_MEMORY) return result;
  return note_allocation(result, log::name_of(next), on_current_device(result, nullptr, bytes));
};

constexpr auto unmap_range = [](auto next, CUdeviceptr address, std::size_t bytes) {
  const CUresult result = next(address, bytes);
  if (result == CUDA_SUCCESS) checker()->blocks.forget_range(address, bytes);
  return result;
};

// Not those that only repeat an earlier fault, or come after the end of CUDA or of the context.
bool is_programs_mistake(CUresult result) {
  return result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_NOT_SUPPORTED ||
         result == CUDA_ERROR_INVALID_HANDLE || result == CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED ||
         result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult report_failed_free(CUresult result, std::string_view call, CUdeviceptr address) {
  if (!options().check || !is_programs_mistake(result)) return result;
  const auto state = checker();
  const Block* const block = state->blocks.containing(address);
  Places places{.use = state->sites.here()};
  std::string cause = "no block that the checker knows is there";
  if (block != nullptr) {
    places.free = block->free.site;
    places.allocation = block->allocation.site;
    cause = block->state != Block::State::live ? "the block is already free"
            : block->address != address
                ? fmt::format("the address is {} bytes into a block", address - block->address)
                : fmt::format("the block is from {}", block->allocation.name);
  }
  state->findings.add(
      bugs::failed_free, places,
      fmt::format("{} fails with error {}; {}", call, static_cast<int>(result), cause));
  return result;
}

// Synchronising a context invalidates its captures, in any mode.
bool await_context_unless_capturing() {
  const NoCapture no_capture;
  return no_capture && below.ctx_synchronize() == CUDA_SUCCESS;
}

// The block is struck off before the driver frees it, since another thread may get its addresses
// at once. `stream` is null for a free that is not in a stream's order.
template <class Free>
CUresult free_block(std::string_view call, CUdeviceptr address, const Stream* stream, Free free) {
  const std::shared_ptr<Context> context = stream != nullptr ? stream->context : current_context();
  std::optional<Block> before;
  bool is_in_quarantine = false;
  if (const auto state = checker(); Block* const block = state->blocks.at(address)) {
    is_in_quarantine = block->state == Block::State::quarantined;
    if (block->state == Block::State::live) {
      before = *block;
      state->blocks.holders.remove(block->share);
      block->state = Block::State::quarantined;
      if (options().check) {
        block->free = stream != nullptr ? state->begin(call, *stream) : Deed{call};
        before->free.site = block->free.site = state->sites.here();
        if (block->is_on_host) state->sources.let_go(address, block->bytes);
        // The driver waits for the device before it frees anything but a pool's block.
        if (stream != nullptr || block->allocation.moment.stream != nullptr) {
          state->check_free(*block, stream != nullptr ? state->order.clock_of(*stream) : Clock{});
        }
        before->has_guard = block->has_guard;
        block->last_uses = {};
        block->accesses = {};
      }
    }
  }
  if (!before)
    return report_failed_free(is_in_quarantine ? CUDA_ERROR_INVALID_VALUE : free(), call, address);

  const bool is_pooled = before->allocation.moment.stream != nullptr;
  const FreedBlock freed{
      address, before->bytes, {.free = before->free.site, .allocation = before->allocation.site}};
  const bool is_for_device = call == "cuMemFree" || call == "cuMemFreeAsync";
  if (before->has_guard && is_for_device && context == before->context && !is_any_capture_open()) {
    if (stream != nullptr) {
      check_guard(freed, *stream);
      if (is_pooled && put_in_quarantine(freed, *stream)) return CUDA_SUCCESS;
    } else if (!is_pooled && await_context_unless_capturing()) {
      check_guard_now(freed);
    }
  }
  if (const auto state = checker(); Block* const block = state->blocks.at(address))
    state->blocks.release(*block);

  const CUresult result = free();
  if (result == CUDA_SUCCESS) {
    if (options().check && stream == nullptr && !is_pooled) checker()->assume_all_known();
    return result;
  }
  before->free = {};
  checker()->blocks.add(std::move(*before));
  return report_failed_free(result, call, address);
}

constexpr auto free_in_stream = [](auto next, CUdeviceptr address, CUstream handle) {
  const std::optional<Stream> stream = running(handle);
  if (!stream) return report_failed_free(next(address, handle), log::name_of(next), address);
  return free_block(log::name_of(next), address, &*stream, [&] { return next(address, handle); });
};

constexpr auto free_now = [](auto next, auto pointer) {
  return free_block(log::name_of(next), as_address(pointer), nullptr,
                    [&] { return next(pointer); });
};

// The guard is ours.
constexpr auto get_range = [](auto next, CUdeviceptr* base, std::size_t* bytes,
                              CUdeviceptr address) {
  const CUresult result = next(base, bytes, address);
  if (result != CUDA_SUCCESS || bytes == nullptr) return result;
  const auto state = checker();
  const Block* const block = state->blocks.containing(address);
  if (block != nullptr && *bytes == block->bytes + guard_bytes) *bytes = block->bytes;
  return result;
};

constexpr auto create_array = [](auto next, auto* array, const auto* shape, auto... levels) {
  if (const CUresult result = next(array, shape, levels...)) return result;
  const std::shared_ptr<Context> context = current_context();
  if (context == nullptr) return CUDA_SUCCESS;
  const auto state = checker();
  const Share share{state->sites.here(), context->device, array_bytes(*shape, levels...)};
  state->arrays[*array] = {share, context};
  state->blocks.holders.add(share);
  return CUDA_SUCCESS;
};

constexpr auto destroy_array = [](auto next, auto array) {
  if (const auto state = checker(); const auto known = state->arrays.extract(array)) {
    state->blocks.holders.remove(known.mapped().first);
  }
  const CUresult result = next(array);
  checker()->assume_all_known();
  return result;
};

// The sources are compared while they are still there.
constexpr auto end_context = [](auto next, auto context_or_device) {
  checker()->assume_all_known();
  const CUresult result = next(context_or_device);
  const auto state = checker();
  state->kernels.clear();
  state->blocks.forget_dead();
  std::erase_if(state->arrays, [&](const auto& each) {
    const auto& [share, context] = each.second;
    if (context->dead) state->blocks.holders.remove(share, false);
    return context->dead.load();
  });
  return result;
};

}  // namespace

void hook_allocations(Driver& table) {
  wrap<&D::mem_alloc_async, &D::mem_alloc_from_pool_async>(table, allocate_in_stream);
  wrap<&D::mem_pool_create>(table, create_pool);
  wrap<&D::mem_alloc>(table, allocate_now);
  wrap<&D::mem_alloc_pitch>(table, allocate_pitched);
  wrap<&D::mem_alloc_managed>(table, allocate_managed);
  wrap<&D::mem_alloc_host, &D::mem_host_alloc>(table, allocate_pinned);
  wrap<&D::mem_host_register>(table, register_host);
  wrap<&D::mem_create>(table, create_handle);
  wrap<&D::mem_map>(table, map_handle);
  wrap<&D::mem_unmap>(table, unmap_range);
  wrap<&D::mem_free_async>(table, free_in_stream);
  wrap<&D::mem_free, &D::mem_free_host, &D::mem_host_unregister>(table, free_now);
  wrap<&D::mem_get_address_range>(table, get_range);
  wrap<&D::array_create, &D::array_3d_create, &D::mipmapped_array_create>(table, create_array);
  wrap<&D::array_destroy, &D::mipmapped_array_destroy>(table, destroy_array);
  wrap<&D::ctx_destroy, &D::ctx_destroy_v1, &D::ctx_detach, &D::device_primary_ctx_release,
       &D::device_primary_ctx_release_v1, &D::device_primary_ctx_reset,
       &D::device_primary_ctx_reset_v1>(table, end_context);
#if CUDA_VERSION >= 12040
  wrap<&D::green_ctx_destroy>(table, end_context);
#endif
}

}  // namespace poolshim::check
