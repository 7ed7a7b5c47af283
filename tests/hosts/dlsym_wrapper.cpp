// Another preload that wraps dlsym, in the way that GPU quota libraries do: it puts its own
// function in place of cuMemAlloc, and finds the driver's by calling dlsym again.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#include "driver/cuda_api.hpp"
#include "driver/linker.hpp"

namespace {

PFN_cuMemAlloc_v3020 mem_alloc_below = nullptr;
thread_local bool resolving = false;

CUresult announce_mem_alloc(CUdeviceptr* pointer, std::size_t bytes) {
  std::puts("wrapper: cuMemAlloc");
  return mem_alloc_below(pointer, bytes);
}

}  // namespace

extern "C" void* dlsym(void* handle, const char* symbol) noexcept {
  if (resolving || std::strcmp(symbol, "cuMemAlloc_v2") != 0) {
    return poolshim::linker::next_dlsym()(handle, symbol);
  }
  resolving = true;
  mem_alloc_below = reinterpret_cast<PFN_cuMemAlloc_v3020>(dlsym(handle, symbol));
  resolving = false;
  return mem_alloc_below != nullptr ? reinterpret_cast<void*>(announce_mem_alloc) : nullptr;
}
