// What to do with a copy that the driver has refused as an invalid value. Thread-safe. It logs
// warnings, so hold no lock.
#pragma once

#include <functional>
#include <string_view>

#include "copy/pointer.hpp"

namespace poolshim::copy {

// One end of a copy, as the program gave it.
struct Side {
  CUmemorytype named_as;
  CUdeviceptr address;
  std::size_t reach;  // From the address to the end of the last row.
};

struct Sides {
  Side to;
  Side from;
};

Sides sides_of(const CUDA_MEMCPY2D& copy);
Sides sides_of(const CUDA_MEMCPY3D& copy);

// The same 2D or 3D copy, with the driver left to find the direction.
template <class Shape>
Shape with_default_kind(Shape copy) {
  const Sides sides = sides_of(copy);
  copy.dstMemoryType = copy.srcMemoryType = CU_MEMORYTYPE_UNIFIED;
  copy.dstDevice = sides.to.address;
  copy.srcDevice = sides.from.address;
  copy.dstHost = nullptr;
  copy.srcHost = nullptr;
  return copy;
}

// Calls `retry`, the same copy with the default kind, if nothing but its kind can be at fault.
// Returns the result for the program.
CUresult repair(const Queries& queries, std::string_view call, const Sides& sides,
                const std::function<CUresult()>& retry);

}  // namespace poolshim::copy
