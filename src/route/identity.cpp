// Calls that ask about an address see our block, not the chunk or slab around it, and see nothing
// where we hold freed memory. What the driver refuses for its pools is refused for ours.
#include <algorithm>
#include <cstring>
#include <vector>

#include "log/log.hpp"
#include "memory/caches.hpp"
#include "memory/mappings.hpp"
#include "memory/owner.hpp"
#include "memory/sync_memops.hpp"
#include "route/hooks.hpp"
#include "track/captures.hpp"

namespace poolshim::route {
namespace {

// Memory that no driver knows, to learn what this one says of a freed pointer.
Address unknown_address() {
  static constinit char pageable = 0;
  return reinterpret_cast<Address>(&pageable);
}

template <class Pointee>
Address to_address(Pointee* pointer) {
  return reinterpret_cast<Address>(pointer);
}

// Whoever has seen or changed a cached allocation must not meet its next owner.
void keep_from_reuse(Address address) {
  pinned_cache().mark(address);
  malloc_cache().mark(address);
}

void set_sync_memops(const Owner& owner, bool on) {
  if (owner.has_no_context()) {
    sync_memops::set(*owner.block, on);
  } else {
    keep_from_reuse(owner.block->address);
  }
}

template <class T>
void store(void* value, T content) {
  std::memcpy(value, &content, sizeof content);
}

// The driver's flags differ in width between attributes and versions, and it has just written 0 or
// 1 there, so the first byte is the one to change.
void store_flag(void* value, bool flag) { store<char>(value, flag ? 1 : 0); }

void correct_mapping(CUpointer_attribute attribute, void* value, const BlockIdentity& block) {
  CUdevice device = 0;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: return store(value, block.address);
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE: return store(value, block.size);
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
      below.ctx_get_device(&device);
      return store<unsigned>(value, mappings::access_of(block.address, device));
    default: return;
  }
}

void correct(CUpointer_attribute attribute, void* value, const Owner& owner) {
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: return store(value, owner.block->buffer_id);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return store(value, owner.block->address);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return store(value, owner.block->size);
    // Asking for the tokens exports the memory, and sets this attribute on the way.
    case CU_POINTER_ATTRIBUTE_P2P_TOKENS: return set_sync_memops(owner, true);
    default: break;
  }
  if (owner.kind == Owner::Kind::mapping) correct_mapping(attribute, value, *owner.block);
  if (!owner.has_no_context()) return;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: return store<CUcontext>(value, nullptr);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: return store(value, owner.pool);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
#if CUDA_VERSION >= 12080
    case CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE:
#endif
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE: return store_flag(value, false);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
      return store_flag(value, sync_memops::is_set(*owner.block));
    default: return;
  }
}

// A driver before CUDA 11.3 knows no pool of a pointer, so it is asked for a value of that size.
CUpointer_attribute known_to_driver(CUpointer_attribute attribute) {
  constexpr int first_with_pool_handle = 11030;
  const bool is_unknown =
      attribute == CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE && driver_version() < first_with_pool_handle;
  return is_unknown ? CU_POINTER_ATTRIBUTE_CONTEXT : attribute;
}

void finish_answer(CUpointer_attribute attribute, void* value, const Owner& owner,
                   Address address) {
  if (attribute == CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE) {
    if (known_to_driver(attribute) != attribute) store<CUmemoryPool>(value, nullptr);
    if (owner.kind == Owner::Kind::whole) store(value, owner.pool);
  }
  if (owner.block) return correct(attribute, value, owner);
  if (owner.is_free() && attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER) {
    Address echoed = 0;
    std::memcpy(&echoed, value, sizeof echoed);
    if (echoed == unknown_address()) store(value, address);
  }
}

constexpr auto pointer_get_attribute = [](auto next, void* value, CUpointer_attribute attribute,
                                          CUdeviceptr address) {
  const Owner owner = owner_of(address);
  // Asking the driver would set SYNC_MEMOPS on the whole slab, and wait. It has no tokens for a
  // pool.
  if (attribute == CU_POINTER_ATTRIBUTE_P2P_TOKENS && owner.has_no_context() && owner.block &&
      value) {
    store(value, CUDA_POINTER_ATTRIBUTE_P2P_TOKENS{});
    set_sync_memops(owner, true);
    return CUDA_SUCCESS;
  }
  const CUresult result =
      next(value, known_to_driver(attribute), owner.is_free() ? unknown_address() : address);
  if (result == CUDA_SUCCESS) finish_answer(attribute, value, owner, address);
  return result;
};

constexpr auto pointer_get_attributes = [](auto next, unsigned count,
                                           CUpointer_attribute* attributes, void** values,
                                           CUdeviceptr address) {
  const Owner owner = owner_of(address);
  const std::span asked(attributes, attributes != nullptr ? count : 0);
  std::vector<CUpointer_attribute> known;
  if (std::ranges::any_of(asked, [](auto each) { return known_to_driver(each) != each; })) {
    std::ranges::transform(asked, std::back_inserter(known), known_to_driver);
  }
  const CUresult result = next(count, known.empty() ? attributes : known.data(), values,
                               owner.is_free() ? unknown_address() : address);
  for (std::size_t i = 0; result == CUDA_SUCCESS && i < asked.size(); ++i) {
    finish_answer(asked[i], values[i], owner, address);
  }
  return result;
};

constexpr auto pointer_set_attribute = [](auto next, const void* value,
                                          CUpointer_attribute attribute, CUdeviceptr address) {
  const Owner owner = owner_of(address);
  if (!owner.block || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS || value == nullptr) {
    return next(value, attribute, owner.is_disguised() ? unknown_address() : address);
  }
  if (const CUresult result = obey_open_captures(nullptr)) return result;
  if (owner.kind == Owner::Kind::mapping) return CUDA_ERROR_NOT_SUPPORTED;
  unsigned on = 0;
  std::memcpy(&on, value, sizeof on);
  set_sync_memops(owner, on != 0);
  return owner.is_pooled() ? CUDA_SUCCESS : next(value, attribute, address);
};

constexpr auto mem_get_address_range = [](auto next, CUdeviceptr* base, std::size_t* size,
                                          CUdeviceptr address) {
  const Owner owner = owner_of(address);
  if (!owner.block) {
    return next(base, size, owner.is_disguised() ? unknown_address() : address);
  }
  if (base != nullptr) *base = owner.block->address;
  if (size != nullptr) *size = owner.block->size;
  return CUDA_SUCCESS;
};

bool is_in_driver_pool(Address address) {
  CUmemoryPool pool = nullptr;
  below.pointer_get_attribute(&pool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, address);
  return pool != nullptr;
}

// For a slab the driver would succeed, and the importer would read the start of the slab.
constexpr auto ipc_get_mem_handle = [](auto next, CUipcMemHandle* handle, CUdeviceptr address) {
  const Owner owner = owner_of(address);
  keep_from_reuse(address);
  const CUresult result =
      owner.is_free() || owner.has_no_context() ? CUDA_ERROR_INVALID_VALUE : next(handle, address);
  if (result == CUDA_ERROR_INVALID_VALUE && (owner.is_pooled() || is_in_driver_pool(address))) {
    log::warning("cuIpcGetMemHandle",
                 "memory from cudaMallocAsync cannot be exported with legacy IPC; set "
                 "POOLSHIM_ASYNC=sync to make each such allocation exportable");
  }
  return result;
};

constexpr auto mem_retain_allocation_handle = [](auto next, CUmemGenericAllocationHandle* handle,
                                                 void* address) {
  return owner_of(to_address(address)).is_pooled() ? CUDA_ERROR_INVALID_VALUE
                                                   : next(handle, address);
};

CUresult mem_pool_export_pointer(CUmemPoolPtrExportData* data, CUdeviceptr address) {
  if (const CUresult result = obey_open_captures(nullptr)) return result;
  // Where there is no pool of the driver's, it may not even have the call.
  return owner_of(address).is_pooled() || !is_in_driver_pool(address)
             ? CUDA_ERROR_INVALID_VALUE
             : below.mem_pool_export_pointer(data, address);
}

// The driver's pools export their memory, live or free, and go on recycling it. So do ours.
constexpr auto mem_get_handle_for_address_range = [](auto next, void* handle, CUdeviceptr address,
                                                     std::size_t bytes, CUmemRangeHandleType type,
                                                     unsigned long long flags) {
  const Owner owner = owner_of(address);
  if (owner.is_free() && owner.pool == nullptr) address = unknown_address();
  keep_from_reuse(address);
  return next(handle, address, bytes, type, flags);
};

bool is_accessible_mapping(const Owner& owner) {
  CUdevice device = 0;
  return owner.kind == Owner::Kind::mapping && owner.block &&
         below.ctx_get_device(&device) == CUDA_SUCCESS &&
         mappings::access_of(owner.block->address, device) != CU_MEM_ACCESS_FLAGS_PROT_NONE;
}

// The driver has an answer for any accessible mapping, but none for a pool's block on a device.
constexpr auto ask_of_host_memory = [](auto next, auto* answer, void* address, auto... rest) {
  const Owner owner = owner_of(to_address(address));
  if (answer != nullptr && ((rest == 0) && ...) && is_accessible_mapping(owner)) {
    if constexpr (sizeof...(rest) == 0) {
      *answer = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
    } else {
      *answer = owner.block->address;  // Whatever the offset.
    }
    return CUDA_SUCCESS;
  }
  const bool is_hidden = owner.is_free() || (owner.is_pooled() && !owner.on_host);
  return next(answer, is_hidden ? reinterpret_cast<void*>(unknown_address()) : address, rest...);
};

constexpr auto unregister = [](auto next, void* address) {
  const bool is_free = owner_of(to_address(address)).is_free();
  return next(is_free ? reinterpret_cast<void*>(unknown_address()) : address);
};

// Only the program's own mappings have access flags.
constexpr auto mem_get_access = [](auto next, unsigned long long* flags,
                                   const CUmemLocation* location, CUdeviceptr address) {
  const Owner owner = owner_of(address);
  const CUresult result = next(flags, location, owner.is_free() ? unknown_address() : address);
  if (result == CUDA_SUCCESS && owner.is_pooled()) *flags = CU_MEM_ACCESS_FLAGS_PROT_NONE;
  return result;
};

// The driver would take our chunks for the program's, and change them.
constexpr auto change_mapping = [](auto next, CUdeviceptr address, auto... rest) {
  return owner_of(address).is_pooled() ? CUDA_ERROR_INVALID_VALUE : next(address, rest...);
};

// These memsets are synchronous in name, but may return before the device has done them. The
// driver's copies ignore the attribute on a pool's block.
constexpr auto finish_if_sync_memops = [](auto next, CUdeviceptr address, auto... rest) {
  const CUresult result = next(address, rest...);
  if (result != CUDA_SUCCESS || !sync_memops::ever_set) return result;
  const Owner owner = owner_of(address);
  if (!owner.is_pooled() || !owner.block || !sync_memops::is_set(*owner.block)) return result;
  const RelaxedCapture relaxed;
  return below.stream_synchronize(next.default_stream());
};

}  // namespace

void hook_identity(Driver& table) {
  wrap<&D::pointer_get_attribute>(table, pointer_get_attribute);
  wrap<&D::pointer_get_attributes>(table, pointer_get_attributes);
  wrap<&D::pointer_set_attribute>(table, pointer_set_attribute);
  wrap<&D::mem_get_access>(table, mem_get_access);
  wrap<&D::mem_get_handle_for_address_range>(table, mem_get_handle_for_address_range);
  wrap<&D::mem_host_get_flags, &D::mem_host_get_device_pointer>(table, ask_of_host_memory);
  wrap<&D::mem_host_unregister>(table, unregister);
  wrap<&D::mem_map, &D::mem_unmap, &D::mem_set_access, &D::mem_address_free>(table, change_mapping);
#if CUDA_VERSION >= 13000
  wrap<&D::mem_get_location_info>(table, [](auto next, CUdeviceptr address, auto... rest) {
    return next(owner_of(address).is_free() ? unknown_address() : address, rest...);
  });
#endif
  wrap<&D::mem_get_address_range>(table, mem_get_address_range);
  wrap<&D::ipc_get_mem_handle>(table, ipc_get_mem_handle);
  wrap<&D::mem_retain_allocation_handle>(table, mem_retain_allocation_handle);
  if (options().async == AsyncChoice::native) return;
  supply<&D::mem_pool_export_pointer>(table, mem_pool_export_pointer);
  wrap<&D::memset_8, &D::memset_16, &D::memset_32, &D::memset_2d_8, &D::memset_2d_16,
       &D::memset_2d_32>(table, finish_if_sync_memops);
}

}  // namespace poolshim::route
