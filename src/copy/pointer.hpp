// What CUDA knows of a pointer. The queries are legal during a capture, and never read the memory.
#pragma once

#include <cstddef>

#include "driver/driver.hpp"

namespace poolshim::copy {

enum class Memory { unknown, device, managed, pinned, host_pool };

struct Pointer {
  CUdeviceptr address = 0;
  Memory memory = Memory::unknown;
  int device = -1;
  // The most that can lie between the address and its allocation's end. Where the driver does not
  // give the allocation's start, as for its host pools, this is the whole size.
  std::size_t room = SIZE_MAX;
};

// The pointer queries as the program sees them, which describe a block rather than its chunk.
struct Queries {
  decltype(Driver::pointer_get_attribute) attribute = nullptr;
  decltype(Driver::mem_get_address_range) range = nullptr;

  [[nodiscard]] Pointer describe(CUdeviceptr address) const;
};

inline CUdeviceptr address_of(CUdeviceptr address) { return address; }
inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

}  // namespace poolshim::copy
