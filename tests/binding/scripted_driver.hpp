// A libcuda.so.1 of a few entry points, which does what no well-behaved driver would on request.
#pragma once

#include "driver/cuda_api.hpp"

struct Script {
  // Runs inside cuStreamSynchronize.
  void (*while_synchronising)() = nullptr;
  // The stream that the last call was given.
  CUstream stream = nullptr;
  // What cuGetProcAddress answers for any name that the driver has.
  void* proc_address = nullptr;
};

extern "C" Script script;

// dlsym, called from inside the driver.
extern "C" void* scripted_dlsym(void* handle, const char* symbol);
