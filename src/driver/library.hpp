// The libcuda.so.1 that the program has loaded. The shim never loads one itself.
//
// These functions take the loader's lock, so hold none of your own. They leave no dlerror() behind.
#pragma once

#include "driver/driver.hpp"
#include "driver/linker.hpp"

namespace poolshim::driver {

struct Library {
  Driver table;
  PFN_cuGetProcAddress_v11030 get_proc_address_v1 = nullptr;
  PFN_cuGetProcAddress_v12000 get_proc_address = nullptr;
};

// The driver's handle, or null while none is loaded. Once found, the driver stays loaded.
void* find_loaded() noexcept;

// The driver's entry points, as `look_up` gives them.
Library load(void* handle, linker::Dlsym look_up) noexcept;

// Whether `address` is the loaded driver's `symbol`, or the next dlsym wrapper's stand-in for it.
bool exports_at(const char* symbol, const void* address) noexcept;

}  // namespace poolshim::driver
