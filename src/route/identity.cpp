// Pointer queries describe our block, not the chunk or slab around it, and exports are refused.
#include <algorithm>
#include <cstring>

#include "log/log.hpp"
#include "pool/ranges.hpp"
#include "pool/stream_pool.hpp"
#include "route/caches.hpp"
#include "route/hooks.hpp"
#include "route/whole_blocks.hpp"

namespace poolshim::route {
namespace {

struct Pointer {
  explicit Pointer(Address address) {
    if (const ranges::Owner owner = ranges::owner_of(address); owner.pool != nullptr) {
      is_ours = is_pooled = true;
      pool = owner.pool->settings().handle;
      block = address_map.identify(address, owner.floor);
      return;
    }
    auto cached = pinned_cache().look_up(address);
    if (!cached.is_ours) cached = malloc_cache().look_up(address);
    is_ours = cached.is_ours;
    block = cached.block;
  }

  [[nodiscard]] bool is_free() const { return is_ours && !block; }

  bool is_ours = false;
  bool is_pooled = false;  // Else it is a whole allocation, though perhaps a larger one.
  CUmemoryPool pool = nullptr;
  std::optional<BlockIdentity> block;  // None if it is ours but free.
};

// Memory that no driver knows, to learn what this one says of a freed pointer.
Address unknown_address() {
  static constinit char pageable = 0;
  return reinterpret_cast<Address>(&pageable);
}

template <class T>
void store(void* value, T content) {
  std::memcpy(value, &content, sizeof content);
}

// The driver's flags differ in width between attributes and versions, and it has just written 0 or
// 1 there, so the first byte is the one to clear.
void clear_flag(void* value) { store<char>(value, 0); }

void correct(CUpointer_attribute attribute, void* value, const Pointer& pointer) {
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: return store(value, pointer.block->buffer_id);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return store(value, pointer.block->address);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return store(value, pointer.block->size);
    default: break;
  }
  if (!pointer.is_pooled) return;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: return store<CUcontext>(value, nullptr);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: return store(value, pointer.pool);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE: return clear_flag(value);
    default: return;
  }
}

CUresult pointer_get_attribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  const Pointer pointer(address);
  if (pointer.is_free()) address = unknown_address();
  if (attribute == CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE && value != nullptr) {
    // A driver before 11.3 does not know this attribute.
    if (CUmemoryPool pool = pointer.block ? pointer.pool : whole::pool_of(address)) {
      store(value, pool);
      return CUDA_SUCCESS;
    }
  }
  const CUresult result = below.pointer_get_attribute(value, attribute, address);
  if (result == CUDA_SUCCESS && pointer.block) correct(attribute, value, pointer);
  return result;
}

CUresult pointer_get_attributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  const Pointer pointer(address);
  const bool is_free = pointer.is_free();
  const CUresult result = below.pointer_get_attributes(count, attributes, values,
                                                       is_free ? unknown_address() : address);
  for (unsigned i = 0; result == CUDA_SUCCESS && i < count; ++i) {
    if (pointer.block) {
      correct(attributes[i], values[i], pointer);
    } else if (is_free && attributes[i] == CU_POINTER_ATTRIBUTE_HOST_POINTER) {
      Address echoed = 0;
      std::memcpy(&echoed, values[i], sizeof echoed);
      if (echoed == unknown_address()) store(values[i], address);
    } else if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE) {
      if (CUmemoryPool pool = whole::pool_of(address)) store(values[i], pool);
    }
  }
  return result;
}

CUresult mem_get_address_range(CUdeviceptr* base, std::size_t* size, CUdeviceptr address) {
  const Pointer pointer(address);
  if (!pointer.block) {
    return below.mem_get_address_range(base, size, pointer.is_ours ? unknown_address() : address);
  }
  if (base != nullptr) *base = pointer.block->address;
  if (size != nullptr) *size = pointer.block->size;
  return CUDA_SUCCESS;
}

bool is_ours(Address address) { return ranges::owner_of(address).pool != nullptr; }

bool is_in_driver_pool(Address address) {
  CUmemoryPool pool = nullptr;
  below.pointer_get_attribute(&pool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, address);
  return pool != nullptr;
}

// For a slab the driver would succeed, and the importer would read the start of the slab.
CUresult ipc_get_mem_handle(CUipcMemHandle* handle, CUdeviceptr address) {
  const bool ours = is_ours(address);
  malloc_cache().mark_exported(address);
  const CUresult result = Pointer(address).is_free() || ours
                              ? CUDA_ERROR_INVALID_VALUE
                              : below.ipc_get_mem_handle(handle, address);
  if (result == CUDA_ERROR_INVALID_VALUE && (ours || is_in_driver_pool(address))) {
    log::warning("cuIpcGetMemHandle",
                 "memory from cudaMallocAsync cannot be exported with legacy IPC; set "
                 "POOLSHIM_ASYNC=sync to make each such allocation exportable");
  }
  return result;
}

CUresult mem_retain_allocation_handle(CUmemGenericAllocationHandle* handle, void* address) {
  return is_ours(reinterpret_cast<Address>(address))
             ? CUDA_ERROR_INVALID_VALUE
             : below.mem_retain_allocation_handle(handle, address);
}

CUresult mem_pool_export_pointer(CUmemPoolPtrExportData* data, CUdeviceptr address) {
  return is_ours(address) ? CUDA_ERROR_INVALID_VALUE : below.mem_pool_export_pointer(data, address);
}

}  // namespace

void hook_identity(Driver& table) {
  wrap(table.pointer_get_attribute, pointer_get_attribute);
  wrap(table.pointer_get_attributes, pointer_get_attributes);
  wrap(table.mem_get_address_range, mem_get_address_range);
  wrap(table.ipc_get_mem_handle, ipc_get_mem_handle);
  wrap(table.mem_retain_allocation_handle, mem_retain_allocation_handle);
  if (options().async != AsyncChoice::native)
    table.mem_pool_export_pointer = mem_pool_export_pointer;
}

}  // namespace poolshim::route
