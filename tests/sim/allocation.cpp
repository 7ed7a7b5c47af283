// Entry points for synchronous allocation, and for asking what a pointer is.
#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "history.hpp"
#include "memory.hpp"
#include "stream.hpp"

namespace sim {
namespace {

struct Array {
  const Context* context;
  std::unique_ptr<Charge> charge;
};

struct IpcHandle {
  CUdeviceptr base;
  std::uint64_t id;
};

auto& arrays = *new std::map<void*, Array>;

Context& allocating_context() {
  Context& context = current_context();
  forbid_strict_captures();
  return context;
}

// The real driver packs small pinned blocks, so where one starts in its page depends on the others.
std::size_t offset_in_page(std::size_t size) {
  constexpr std::size_t page = 4096;
  static std::size_t packed = 0;
  return size < mebibyte - page ? std::exchange(packed, (packed + size) % page) : 0;
}

Region& allocate(Kind kind, Context& context, std::size_t bytes) {
  const std::size_t size = Storage::size_for(bytes);
  std::unique_ptr<Charge> charge;
  if (kind == Kind::device) charge = charge_device(context.device, size);
  if (kind == Kind::pinned) {
    charge = std::make_unique<Charge>(device_at(context.device).pinned, size);
  }
  const std::size_t offset = kind == Kind::pinned ? offset_in_page(size) : 0;
  auto storage = std::make_shared<Storage>(offset + bytes);
  storage->charge = std::move(charge);
  if (kind == Kind::pinned && size >= granularity) {
    // A forked child shares pinned memory.
    require(mmap(pointer_to(storage->base()), storage->size(), PROT_READ | PROT_WRITE,
                 MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) != MAP_FAILED,
            CUDA_ERROR_OUT_OF_MEMORY);
  }
  return add_region({.kind = kind,
                     .base = storage->base() + offset,
                     .size = bytes,
                     .storage = storage,
                     .device = context.device,
                     .context = &context,
                     .on_host = kind == Kind::pinned});
}

// Waits for the owning context only. Another context's work on the memory is a violation.
void wait_and_free(const Region& region) {
  const CUdeviceptr base = region.base;
  const std::uint64_t id = region.id;
  Context& context = usable(*region.context);
  forbid_strict_captures();
  synchronize(context);
  const Region& remaining = region_at(base);
  require(remaining.id == id);
  check_release({}, base, remaining.size);
  remove_region(remaining);
}

// The real driver waits for the device before it gives up, if it has a graph's remains to clear.
void wait_if_short(Context& context, std::size_t bytes) {
  if (!device_at(context.device).has_room(Storage::size_for(bytes)) &&
      std::exchange(process().has_destroyed_executables, false)) {
    synchronize(context);
  }
}

std::size_t element_size(CUarray_format format) {
  switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8: return 1;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF: return 2;
    default: return 4;
  }
}

// An array takes up memory, and has no contents.
template <class Handle>
void create_array(Handle* handle, const CUDA_ARRAY3D_DESCRIPTOR& shape, unsigned levels) {
  Handle& out = required(handle);
  Context& context = allocating_context();
  require(shape.Width > 0 && shape.NumChannels > 0 && shape.NumChannels <= 4);
  require(std::max({shape.Width, shape.Height, shape.Depth}) <= 131072);
  std::size_t bytes = 0;
  for (unsigned level = 0; level < std::clamp(levels, 1U, 18U); ++level) {
    const auto scaled = [&](std::size_t extent) { return std::max(extent >> level, 1UL); };
    bytes += scaled(shape.Width) * scaled(shape.Height) * scaled(shape.Depth) * shape.NumChannels *
             element_size(shape.Format);
  }
  wait_if_short(context, bytes);
  std::unique_ptr<Charge> charge = charge_device(context.device, Storage::size_for(bytes));
  out = next_handle<Handle>();
  arrays[out] = {&context, std::move(charge)};
}

Region* mapped_region(CUdeviceptr address) {
  Region* region = region_containing(address);
  return region && region->mapped ? region : nullptr;
}

const Region& host_region(const void* pointer) {
  const Region& region = required(mapped_region(address_of(pointer)));
  // The real driver takes a mapping that the device can access for host memory.
  require(region.on_host || region.kind == Kind::managed ||
          (region.kind == Kind::mapping && may_access(current_context(), region, false)));
  return region;
}

bool is_in_host_pool(const Region& region) { return region.kind == Kind::pool && region.on_host; }

template <class T>
void store(void* data, T value) {
  std::memcpy(data, &value, sizeof(T));  // NOLINT(bugprone-sizeof-expression)
}

// With no region, gives the values of memory that CUDA does not know.
void read_attribute(void* data, CUpointer_attribute attribute, CUdeviceptr address,
                    const Region* known) {
  static const Region& unknown =
      *new Region{.kind = Kind::registered, .base = 0, .size = 0, .id = 0};
  const Region& region = known ? *known : unknown;
  const bool managed = region.kind == Kind::managed;
  const Storage* reservation = region.kind == Kind::mapping ? region.storage.get() : nullptr;
  require(data != nullptr);
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: return store(data, handle_of(region.context));
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      if (!known) return store(data, 0U);
      return store(data, region.on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: return store(data, known ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return store(data, !known || region.on_host || managed ? address : 0);
    case CU_POINTER_ATTRIBUTE_P2P_TOKENS:
      if (known) region_containing(address)->sync_memops = true;
      return store(data, CUDA_POINTER_ATTRIBUTE_P2P_TOKENS{});
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: return store<unsigned>(data, region.sync_memops);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID: return store(data, region.id);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return store<unsigned>(data, managed);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return store(data, known ? region.device : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
      return store<unsigned>(data, region.kind == Kind::device);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      if (is_in_host_pool(region)) return store<CUdeviceptr>(data, 0);
      return store(data, reservation ? reservation->base() : region.base);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return store(data, reservation ? reservation->size() : region.size);
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: return store(data, region.base);
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE: return store(data, region.size);
    case CU_POINTER_ATTRIBUTE_MAPPED: return store<unsigned>(data, known != nullptr);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES: return store<std::uint64_t>(data, 0);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return store(data, region.pool ? handle_of(*region.pool) : nullptr);
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
      if (!known || !may_access(current_context(), region, false)) {
        return store(data, CU_POINTER_ATTRIBUTE_ACCESS_FLAG_NONE);
      }
      return store(data, may_access(current_context(), region, true)
                             ? CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE
                             : CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READ);
    default: refuse(CUDA_ERROR_INVALID_VALUE);
  }
}

}  // namespace

void free_context_memory(const Context& context) {
  std::erase_if(arrays, [&](const auto& entry) { return entry.second.context == &context; });
  for (auto next = regions().begin(); next != regions().end();) {
    const Region& region = next++->second;
    if (region.context != &context) continue;
    check_release({}, region.base, region.size);
    remove_region(region);
  }
}

void mem_get_info(std::size_t* free, std::size_t* total) {
  const Device& device = device_at(current_context().device);
  if (free) *free = device.capacity - device.used;
  if (total) *total = device.capacity;
}

void mem_alloc(CUdeviceptr* address, std::size_t bytes) {
  Context& context = allocating_context();
  required(address) = 0;
  require(bytes > 0);
  wait_if_short(context, bytes);
  *address = allocate(Kind::device, context, bytes).base;
}

void mem_alloc_pitch(CUdeviceptr* address, std::size_t* pitch, std::size_t width,
                     std::size_t height, unsigned element) {
  require(element == 4 || element == 8 || element == 16);
  require(height == 0 || width < absurd_size / height, CUDA_ERROR_OUT_OF_MEMORY);
  required(pitch) = round_up(width, alignment);
  mem_alloc(address, *pitch * height);
}

// Managed memory never moves here, so these only check the address.
void mem_advise_v1(CUdeviceptr address, std::size_t, CUmem_advise, CUdevice) {
  require(required(region_containing(address)).kind == Kind::managed);
}

void mem_prefetch_v1(CUdeviceptr address, std::size_t bytes, CUdevice, CUstream stream) {
  stream_from(stream);
  mem_advise_v1(address, bytes, {}, {});
}

void mem_advise(CUdeviceptr address, std::size_t bytes, CUmem_advise, CUmemLocation) {
  mem_advise_v1(address, bytes, {}, {});
}

void mem_prefetch(CUdeviceptr address, std::size_t bytes, CUmemLocation, unsigned,
                  CUstream stream) {
  mem_prefetch_v1(address, bytes, {}, stream);
}

void mem_discard_batch(CUdeviceptr* addresses, std::size_t* sizes, std::size_t count,
                       unsigned long long, CUstream stream) {
  for (std::size_t i = 0; i < count; ++i) mem_prefetch_v1(addresses[i], sizes[i], {}, stream);
}

void mem_prefetch_batch(CUdeviceptr* addresses, std::size_t* sizes, std::size_t count,
                        CUmemLocation*, std::size_t*, std::size_t, unsigned long long flags,
                        CUstream stream) {
  mem_discard_batch(addresses, sizes, count, flags, stream);
}

void mem_alloc_managed(CUdeviceptr* address, std::size_t bytes, unsigned flags) {
  Context& context = allocating_context();
  required(address) = 0;
  require(bytes > 0 && (flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST));
  *address = allocate(Kind::managed, context, bytes).base;
}

void mem_free(CUdeviceptr address) {
  if (address == 0) return;
  forbid_strict_captures();
  Region& region = region_at(address);
  if (region.kind == Kind::device || region.kind == Kind::managed) return wait_and_free(region);
  require(region.kind == Kind::pool || region.kind == Kind::graph);
  allocating_context();
  if (region.kind == Kind::pool) {
    free_pool_block(region);
  } else {
    free_graph_block(region);
  }
}

void mem_host_alloc(void** pointer, std::size_t bytes, unsigned flags) {
  constexpr unsigned all_flags =
      CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
  Context& context = allocating_context();
  required(pointer) = nullptr;
  require(flags <= all_flags);
  if (bytes == 0) return;
  Region& region = allocate(Kind::pinned, context, bytes);
  region.flags = (flags & CU_MEMHOSTALLOC_WRITECOMBINED) | CU_MEMHOSTALLOC_DEVICEMAP;
  *pointer = pointer_to(region.base);
}

void mem_alloc_host(void** pointer, std::size_t bytes) { mem_host_alloc(pointer, bytes, 0); }

void mem_free_host(void* pointer) {
  if (!pointer) return;
  forbid_strict_captures();
  const Region& region = region_at(address_of(pointer));
  require(region.kind == Kind::pinned);
  wait_and_free(region);
}

void mem_host_register(void* pointer, std::size_t bytes, unsigned flags) {
  Context& context = allocating_context();
  const CUdeviceptr base = address_of(pointer);
  require(bytes > 0 && bytes < absurd_size && is_pageable(base) && is_pageable(base + bytes - 1));
  const auto next = regions().lower_bound(base);
  require(!region_containing(base) && (next == regions().end() || next->first >= base + bytes),
          CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  add_region({.kind = Kind::registered,
              .base = base,
              .size = bytes,
              .device = context.device,
              .context = &context,
              .on_host = true,
              .flags = flags | CU_MEMHOSTREGISTER_DEVICEMAP});
}

void mem_host_unregister(void* pointer) {
  require(mapped_region(address_of(pointer)) != nullptr, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
  const Region& region = region_at(address_of(pointer));
  require(region.kind == Kind::registered);
  wait_and_free(region);
}

void mem_host_get_device_pointer(CUdeviceptr* address, void* pointer, unsigned flags) {
  require(flags == 0);
  const Region& region = host_region(pointer);
  required(address) = region.kind == Kind::mapping ? region.base : address_of(pointer);
}

void mem_host_get_flags(unsigned* flags, void* pointer) {
  required(flags) = host_region(pointer).flags;
}

void array_create(CUarray* handle, const CUDA_ARRAY_DESCRIPTOR* descriptor) {
  const CUDA_ARRAY_DESCRIPTOR& flat = required(descriptor);
  create_array(handle, {flat.Width, flat.Height, 0, flat.Format, flat.NumChannels, 0}, 1);
}

void array_3d_create(CUarray* handle, const CUDA_ARRAY3D_DESCRIPTOR* descriptor) {
  create_array(handle, required(descriptor), 1);
}

void mipmapped_array_create(CUmipmappedArray* handle, const CUDA_ARRAY3D_DESCRIPTOR* descriptor,
                            unsigned levels) {
  create_array(handle, required(descriptor), levels);
}

void array_destroy(CUarray handle) { require(arrays.erase(handle) > 0, CUDA_ERROR_INVALID_HANDLE); }

void mipmapped_array_destroy(CUmipmappedArray handle) {
  require(arrays.erase(handle) > 0, CUDA_ERROR_INVALID_HANDLE);
}

void mem_get_address_range(CUdeviceptr* base, std::size_t* size, CUdeviceptr address) {
  const Region* region = mapped_region(address);
  if (!region || is_in_host_pool(*region)) refuse(CUDA_ERROR_NOT_FOUND);
  if (base) *base = region->base;
  if (size) *size = region->size;
}

void pointer_get_attribute(void* data, CUpointer_attribute attribute, CUdeviceptr address) {
  const Region* region = mapped_region(address);
  if (!region) {
    current_call().result = CUDA_ERROR_INVALID_VALUE;
    return;
  }
  require(attribute != CU_POINTER_ATTRIBUTE_HOST_POINTER || region->on_host ||
          region->kind == Kind::managed);
  read_attribute(data, attribute, address, region);
}

void pointer_get_attributes(unsigned count, CUpointer_attribute* attributes, void** data,
                            CUdeviceptr address) {
  if (count == 0 || !attributes || !data) refuse(CUDA_ERROR_INVALID_VALUE);
  require(std::count(attributes, attributes + count, CU_POINTER_ATTRIBUTE_P2P_TOKENS) == 0);
  const Region* region = mapped_region(address);
  for (unsigned i = 0; i < count; ++i) read_attribute(data[i], attributes[i], address, region);
}

void pointer_set_attribute(const void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  forbid_strict_captures();
  Region& region = required(mapped_region(address));
  require(attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
  require(region.kind != Kind::mapping, CUDA_ERROR_NOT_SUPPORTED);
  region.sync_memops = required(static_cast<const unsigned*>(value)) != 0;
}

// The file leads nowhere.
void mem_get_handle_for_address_range(void* handle, CUdeviceptr address, std::size_t bytes,
                                      CUmemRangeHandleType /*type*/, unsigned long long /*flags*/) {
  require(address % 4096 == 0 && bytes % 4096 == 0);
  require(is_kept_by_a_device_pool(address) || !required(mapped_region(address)).on_host);
  required(static_cast<int*>(handle)) = open("/dev/null", O_RDONLY | O_CLOEXEC);
}

// Only the first part of the range is described.
void mem_get_location_info(CUdeviceptr address, std::size_t /*bytes*/, std::size_t /*summary*/,
                           std::size_t /*sampling*/, CUmemLocation* location) {
  const Region& region = required(mapped_region(address));
  required(location) = {region.on_host ? CU_MEM_LOCATION_TYPE_HOST : CU_MEM_LOCATION_TYPE_DEVICE,
                        region.device};
}

// As on the real driver, the handle names the whole allocation and forgets the offset.
void ipc_get_mem_handle(CUipcMemHandle* handle, CUdeviceptr address) {
  const Region& region = required(mapped_region(address));
  require(region.kind == Kind::device);
  required(handle) = {};
  store(handle->reserved, IpcHandle{region.base, region.id});
}

// Unlike the real driver this works in the exporting process, and only there.
void ipc_open_mem_handle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  current_context();
  require(flags <= CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  IpcHandle exported{};
  std::memcpy(&exported, handle.reserved, sizeof exported);
  Region& region = region_at(exported.base);
  require(region.id == exported.id);
  required(address) = region.base;
  ++region.imports;
}

void ipc_close_mem_handle(CUdeviceptr address) {
  Region& region = region_at(address);
  require(region.kind == Kind::device && region.imports > 0);
  --region.imports;
}

}  // namespace sim
