// The toolkit's driver types. Code under src/ and shim/ includes this, never <cuda.h> itself.
#pragma once

// Declares the older ABIs, which old runtimes still ask for, and stops cuda.h from renaming
// `cuMemAlloc` to `cuMemAlloc_v2`.
#define __CUDA_API_VERSION_INTERNAL  // NOLINT(bugprone-reserved-identifier)
#include <cuda.h>
#include <cudaTypedefs.h>
#undef __CUDA_API_VERSION_INTERNAL

#include <cstddef>
#include <cstring>

// A program may use these whichever toolkit poolshim was built with.
#if CUDA_VERSION < 12020
inline constexpr auto CU_MEM_LOCATION_TYPE_HOST = static_cast<CUmemLocationType>(2);
inline constexpr auto CU_MEM_LOCATION_TYPE_HOST_NUMA = static_cast<CUmemLocationType>(3);
#endif

namespace poolshim {

// The fields of CUmemPoolProps that older toolkits declare as reserved bytes.
struct NewerPoolProps {
  static constexpr std::size_t offset =
      offsetof(CUmemPoolProps, win32SecurityAttributes) + sizeof(void*);

  std::size_t max_size = 0;
  unsigned short usage = 0;

  static NewerPoolProps of(const CUmemPoolProps& properties) {
    const char* const bytes = reinterpret_cast<const char*>(&properties) + offset;
    NewerPoolProps newer;
    std::memcpy(&newer.max_size, bytes, sizeof max_size);
    std::memcpy(&newer.usage, bytes + sizeof max_size, sizeof usage);
    return newer;
  }
  static void set_max_size(CUmemPoolProps& properties, std::size_t bytes) {
    std::memcpy(reinterpret_cast<char*>(&properties) + offset, &bytes, sizeof bytes);
  }
};

#if CUDA_VERSION >= 13000
static_assert(offsetof(CUmemPoolProps, maxSize) == NewerPoolProps::offset);
static_assert(offsetof(CUmemPoolProps, usage) == NewerPoolProps::offset + sizeof(std::size_t));
#endif

}  // namespace poolshim
