// Capability queries: they report what is supplied, and warn of what is not.
#include <fmt/format.h>

#include "log/log.hpp"
#include "pool/context.hpp"
#include "route/device.hpp"
#include "route/hooks.hpp"
#include "route/host_pools.hpp"

namespace poolshim::route {
namespace {

void warn_of_missing_vmm(std::string_view call, int device) {
  log::warning(call, fmt::format("device {} has no virtual memory management (VMM), and poolshim "
                                 "does not supply it; the program needs a path without cuMemMap",
                                 device));
}

CUresult device_get_attribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const CUresult result = below.device_get_attribute(value, attribute, device);
  const bool is_supplied = attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED ||
                           attribute == host_numa_pools_supported ||
                           attribute == host_pools_supported;
  if (is_supplied && options().advertise) {
    // An old driver does not know the attribute.
    const bool unknown = result == CUDA_ERROR_INVALID_VALUE && value && is_device(device);
    if (result != CUDA_SUCCESS && !unknown) return result;
    *value = 1;
    return CUDA_SUCCESS;
  }
  if (attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED &&
      result == CUDA_SUCCESS && *value == 0) {
    warn_of_missing_vmm("cuDeviceGetAttribute", device);
  }
  return result;
}

CUresult mem_get_allocation_granularity(std::size_t* granularity,
                                        const CUmemAllocationProp* properties,
                                        CUmemAllocationGranularity_flags option) {
  const CUresult result = below.mem_get_allocation_granularity(granularity, properties, option);
  if (result == CUDA_ERROR_NOT_SUPPORTED && properties != nullptr &&
      properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE) {
    warn_of_missing_vmm("cuMemGetAllocationGranularity", properties->location.id);
  }
  return result;
}

}  // namespace

void hook_capabilities(Driver& table) {
  wrap(table.device_get_attribute, device_get_attribute);
  wrap(table.mem_get_allocation_granularity, mem_get_allocation_granularity);
}

}  // namespace poolshim::route
