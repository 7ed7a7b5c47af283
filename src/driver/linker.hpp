// The dynamic linker's own lookups. Inside libpoolshim.so a plain call to dlsym would come back
// to the shim, so all product code goes through these.
//
// Both may run before a sanitizer or a replacement malloc has started: they are uninstrumented,
// and need nothing to have been constructed. Their first call takes the loader's lock.
#pragma once

namespace poolshim::linker {

using Dlsym = void* (*)(void* handle, const char* symbol);

// The C library's dlsym, which no preloaded library has wrapped.
Dlsym libc_dlsym() noexcept;

// The dlsym that the program would call without the shim: another wrapper's, or the C library's.
Dlsym next_dlsym() noexcept;

}  // namespace poolshim::linker
