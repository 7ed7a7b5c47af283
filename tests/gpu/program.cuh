// What the GPU test programs share.
#pragma once

#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>

#define CHECK(call) require_success((call), #call, __LINE__)

// Leaves without running destructors, because other threads may be inside CUDA.
inline void require_success(cudaError_t error, const char* call, int line) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "line %d: %s: %s (%d)\n", line, call, cudaGetErrorString(error), error);
  std::_Exit(EXIT_FAILURE);
}

inline cudaStream_t new_stream() {
  cudaStream_t stream = nullptr;
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

// The device's clock, which bounds every kernel that spins.
__device__ inline unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
