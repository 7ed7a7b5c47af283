// Uses compiler builtins, not std::atomic: the link may pick another file's instrumented copy of
// any inline function.
#include "driver/linker.hpp"

#include <dlfcn.h>

namespace poolshim::linker {
namespace {

// glibc 2.34 gave dlsym a new version, and kept the one that the architecture began with.
#if defined(__x86_64__)
constexpr const char* base_version = "GLIBC_2.2.5";
#elif defined(__aarch64__)
constexpr const char* base_version = "GLIBC_2.17";
#else
#error "poolshim supports x86-64 and aarch64"
#endif

// Threads that race here find the same address, so no lock is needed.
Dlsym remember(Dlsym& slot, void* address) {
  if (address == nullptr) __builtin_trap();
  const auto function = reinterpret_cast<Dlsym>(address);
  __atomic_store_n(&slot, function, __ATOMIC_RELAXED);
  return function;
}

}  // namespace

Dlsym libc_dlsym() noexcept {
  static Dlsym found = nullptr;
  if (Dlsym known = __atomic_load_n(&found, __ATOMIC_RELAXED)) return known;
  return remember(found, dlvsym(RTLD_NEXT, "dlsym", base_version));
}

Dlsym next_dlsym() noexcept {
  static Dlsym found = nullptr;
  if (Dlsym known = __atomic_load_n(&found, __ATOMIC_RELAXED)) return known;
  return remember(found, libc_dlsym()(RTLD_NEXT, "dlsym"));
}

}  // namespace poolshim::linker
