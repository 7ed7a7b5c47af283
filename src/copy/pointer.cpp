#include "copy/pointer.hpp"

#include <cstdint>

namespace poolshim::copy {

// One attribute at a time, because an old driver refuses a whole list for one that it lacks.
Pointer Queries::describe(CUdeviceptr address) const {
  // Wide enough for each of them, and zero if the driver has no answer.
  const auto read = [&](CUpointer_attribute which) {
    std::uint64_t value = 0;
    return attribute(&value, which, address) == CUDA_SUCCESS ? value : 0;
  };

  Pointer pointer{address};
  const std::uint64_t type = read(CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
  if (type == 0) return pointer;
  if (read(CU_POINTER_ATTRIBUTE_IS_MANAGED) != 0) {
    pointer.memory = Memory::managed;
  } else if (type == CU_MEMORYTYPE_HOST) {
    const bool pooled = read(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE) != 0;
    pointer.memory = pooled ? Memory::host_pool : Memory::pinned;
  } else {
    pointer.memory = Memory::device;
    pointer.device = static_cast<int>(read(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL));
  }

  if (const std::size_t size = read(CU_POINTER_ATTRIBUTE_RANGE_SIZE)) {
    const std::size_t offset = address - read(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR);
    pointer.room = offset < size ? size - offset : size;
  }
  return pointer;
}

}  // namespace poolshim::copy
