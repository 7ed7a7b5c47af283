// Virtual memory management. Bytes live in the reservation and not in the physical allocation, so
// they do not survive an unmap, and one allocation cannot be mapped twice at once.
#include <sys/mman.h>

#include <fcntl.h>
#include <algorithm>

#include "history.hpp"
#include "memory.hpp"

namespace sim {

struct PhysicalMemory {
  CUmemGenericAllocationHandle handle = next_handle<CUmemGenericAllocationHandle>();
  CUmemAllocationProp prop = {};
  std::size_t size = 0;
  std::unique_ptr<Charge> charge;
  int references = 1;
  bool mapped = false;
};

namespace {

auto& handles = *new std::map<CUmemGenericAllocationHandle, std::shared_ptr<PhysicalMemory>>;

void require_vmm() {
  const std::vector<Device>& devices = process().devices;
  require(std::any_of(devices.begin(), devices.end(),
                      [](const Device& device) { return device.has_vmm; }),
          CUDA_ERROR_NOT_SUPPORTED);
}

CUdevice device_for(const CUmemAllocationProp& prop) {
  require(prop.type == CU_MEM_ALLOCATION_TYPE_PINNED);
  require(prop.location.type != CU_MEM_LOCATION_TYPE_INVALID);
  require(prop.location.type == CU_MEM_LOCATION_TYPE_DEVICE && device_at(prop.location.id).has_vmm,
          CUDA_ERROR_NOT_SUPPORTED);
  return prop.location.id;
}

bool is_granular(std::size_t bytes) { return bytes > 0 && bytes % granularity == 0; }

const std::shared_ptr<PhysicalMemory>& physical_from(CUmemGenericAllocationHandle handle) {
  const auto found = handles.find(handle);
  require(found != handles.end());
  return found->second;
}

bool has_mapping_in(CUdeviceptr address, std::size_t bytes) {
  const auto next = regions().lower_bound(address);
  return region_containing(address) || (next != regions().end() && next->first - address < bytes);
}

// Refuses unless whole mappings cover exactly the range.
std::vector<Region*> mappings_in(CUdeviceptr address, std::size_t bytes) {
  require_vmm();
  require(is_granular(bytes));
  std::vector<Region*> found;
  for (std::size_t offset = 0; offset < bytes; offset += found.back()->size) {
    Region& region = region_at(address + offset);
    require(region.kind == Kind::mapping && region.size <= bytes - offset);
    found.push_back(&region);
  }
  return found;
}

}  // namespace

std::map<CUdeviceptr, std::shared_ptr<Storage>>& reservations() {
  static auto& all = *new std::map<CUdeviceptr, std::shared_ptr<Storage>>;
  return all;
}

void mem_get_allocation_granularity(std::size_t* bytes, const CUmemAllocationProp* prop,
                                    CUmemAllocationGranularity_flags /*option*/) {
  device_for(required(prop));
  required(bytes) = granularity;
}

// The address is a hint, which the driver is free to ignore.
void mem_address_reserve(CUdeviceptr* address, std::size_t bytes, std::size_t aligned_to,
                         CUdeviceptr hint, unsigned long long flags) {
  require_vmm();
  CUdeviceptr& out = required(address);
  require(is_granular(bytes) && hint % granularity == 0 && flags == 0);
  require(aligned_to == 0 || (std::has_single_bit(aligned_to) && aligned_to < absurd_size));
  auto storage = std::make_shared<Storage>(bytes, std::max(aligned_to, granularity));
  out = storage->base();
  reservations()[out] = std::move(storage);
}

void mem_address_free(CUdeviceptr address, std::size_t bytes) {
  require_vmm();
  const auto found = reservations().find(address);
  require(found != reservations().end() && found->second->size() == bytes);
  require(!has_mapping_in(address, bytes));
  reservations().erase(found);
}

void mem_create(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                const CUmemAllocationProp* prop, unsigned long long flags) {
  const CUdevice device = device_for(required(prop));
  CUmemGenericAllocationHandle& out = required(handle);
  require(is_granular(bytes) && flags == 0);
  auto physical = std::make_shared<PhysicalMemory>();
  physical->prop = *prop;
  physical->size = bytes;
  physical->charge = charge_device(device, bytes);
  out = physical->handle;
  handles[out] = std::move(physical);
}

void mem_release(CUmemGenericAllocationHandle handle) {
  require_vmm();
  if (--physical_from(handle)->references == 0) handles.erase(handle);
}

void mem_map(CUdeviceptr address, std::size_t bytes, std::size_t offset,
             CUmemGenericAllocationHandle handle, unsigned long long flags) {
  require_vmm();
  const std::shared_ptr<PhysicalMemory>& physical = physical_from(handle);
  require(is_granular(bytes) && address % granularity == 0 && flags == 0);
  require(offset == 0 && bytes == physical->size && !physical->mapped, CUDA_ERROR_NOT_SUPPORTED);
  const auto next = reservations().upper_bound(address);
  require(next != reservations().begin());
  const std::shared_ptr<Storage>& storage = std::prev(next)->second;
  require(address + bytes <= storage->base() + storage->size() && !has_mapping_in(address, bytes));
  physical->mapped = true;
  add_region({.kind = Kind::mapping,
              .base = address,
              .size = bytes,
              .storage = storage,
              .device = physical->prop.location.id,
              .flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP,
              .access = std::make_shared<AccessList>(),
              .physical = physical});
}

void mem_unmap(CUdeviceptr address, std::size_t bytes) {
  const std::vector<Region*> mappings = mappings_in(address, bytes);
  check_release({}, address, bytes);
  for (const Region* region : mappings) {
    region->physical->mapped = false;
    remove_region(*region);
  }
  madvise(pointer_to(address), bytes, MADV_DONTNEED);
}

void mem_set_access(CUdeviceptr address, std::size_t bytes, const CUmemAccessDesc* descriptions,
                    std::size_t count) {
  const std::vector<Region*> mappings = mappings_in(address, bytes);
  require(count > 0);
  for (const Region* region : mappings) region->access->apply(descriptions, count, region->device);
}

void mem_get_access(unsigned long long* flags, const CUmemLocation* location, CUdeviceptr address) {
  require_vmm();
  const Region& region = required(region_containing(address));
  require(region.mapped && required(location).type == CU_MEM_LOCATION_TYPE_DEVICE);
  device_at(location->id);
  required(flags) = region.kind == Kind::mapping ? region.access->get(location->id) : 0;
}

void mem_retain_allocation_handle(CUmemGenericAllocationHandle* handle, void* pointer) {
  require_vmm();
  const Region& region = required(region_containing(address_of(pointer)));
  PhysicalMemory& physical = required(region.physical.get());
  required(handle) = physical.handle;
  ++physical.references;
  handles[physical.handle] = region.physical;
}

// The file leads nowhere.
void mem_export(void* exported, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                unsigned long long /*flags*/) {
  require((physical_from(handle)->prop.requestedHandleTypes & type) != 0);
  required(static_cast<int*>(exported)) = open("/dev/null", O_RDONLY | O_CLOEXEC);
}

void mem_get_allocation_properties(CUmemAllocationProp* prop, CUmemGenericAllocationHandle handle) {
  required(prop) = physical_from(handle)->prop;
}

}  // namespace sim
