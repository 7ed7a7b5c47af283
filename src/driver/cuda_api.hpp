// The toolkit's driver types. Code under src/ and shim/ includes this, never <cuda.h> itself.
#pragma once

// Declares the older ABIs, which old runtimes still ask for, and stops cuda.h from renaming
// `cuMemAlloc` to `cuMemAlloc_v2`.
#define __CUDA_API_VERSION_INTERNAL  // NOLINT(bugprone-reserved-identifier)
#include <cuda.h>
#include <cudaTypedefs.h>
#undef __CUDA_API_VERSION_INTERNAL
