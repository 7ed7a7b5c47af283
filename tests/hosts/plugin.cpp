// A library that a program opens, as Python does an extension. Built with and without the driver
// among its dependencies.
#include <dlfcn.h>

#include "driver/cuda_api.hpp"

// Binds to dlsym as a library built against glibc 2.33 or older does.
#if defined(OLD_GLIBC) && defined(__x86_64__)
asm(".symver dlsym, dlsym@GLIBC_2.2.5");
#elif defined(OLD_GLIBC)
asm(".symver dlsym, dlsym@GLIBC_2.17");
#endif

extern "C" {

void* plugin_dlsym(void* handle, const char* symbol) {
  void* volatile address = dlsym(handle, symbol);  // A tail call would hide the caller.
  return address;
}

#ifdef LINKED_TO_DRIVER
void* plugin_linked_init() { return reinterpret_cast<void*>(cuInit); }
#else
// Driver names that are not the driver's, as in a library of stubs.
CUresult cuInit(unsigned int /*flags*/) { return CUDA_ERROR_STUB_LIBRARY; }
int cudnnCreate() { return 0; }
#endif
}
