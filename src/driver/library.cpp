#include "driver/library.hpp"

#include <dlfcn.h>

#include <atomic>

namespace poolshim::driver {

void* find_loaded() noexcept {
  static constinit std::atomic<void*> found = nullptr;
  if (void* handle = found.load(std::memory_order_acquire)) return handle;

  // The loader matches sonames, so this also finds a driver opened as libcuda.so or by its path.
  void* handle = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  dlerror();
  if (handle != nullptr) found.store(handle, std::memory_order_release);
  return handle;
}

Library load(void* handle, linker::Dlsym look_up) noexcept {
  const auto resolve = [&]<typename Function>(Function& slot, const char* symbol) {
    slot = reinterpret_cast<Function>(look_up(handle, symbol));
  };
  Library library;
#define POOLSHIM_TWIN_none(slot, symbol)
#define POOLSHIM_TWIN_ptsz(slot, symbol)
#define POOLSHIM_TWIN_ptds(slot, symbol) resolve(library.table.slot##_ptds, symbol "_ptds");
#define POOLSHIM_CALLED(slot, name, symbol, version) resolve(library.table.slot, #symbol);
#define POOLSHIM_HOOKED(slot, name, symbol, version, arity, twin) \
  resolve(library.table.slot, #symbol);                           \
  POOLSHIM_TWIN_##twin(slot, #symbol)
#include "driver/entry_points.def"
  resolve(library.get_proc_address_v1, "cuGetProcAddress");
  resolve(library.get_proc_address, "cuGetProcAddress_v2");
  dlerror();
  return library;
}

bool exports_at(const char* symbol, const void* address) noexcept {
  void* handle = find_loaded();
  if (handle == nullptr || address == nullptr) return false;
  const bool matches = address == linker::libc_dlsym()(handle, symbol) ||
                       address == linker::next_dlsym()(handle, symbol);
  dlerror();
  return matches;
}

}  // namespace poolshim::driver
