// The benchmarks call the ordinary runtime API and know nothing of the shim.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>

namespace bench {

// A failed call is fast, so going on would report a time that means nothing.
inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "poolshim_bench: %s\n", cudaGetErrorString(error));
  std::exit(EXIT_FAILURE);
}

class Stream {
 public:
  Stream() { check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking)); }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() {
    check(cudaStreamSynchronize(stream_));
    check(cudaStreamDestroy(stream_));
  }

  [[nodiscard]] void* allocate(std::size_t bytes) const {
    void* block = nullptr;
    check(cudaMallocAsync(&block, bytes, stream_));
    return block;
  }

  void free(void* block) const { check(cudaFreeAsync(block, stream_)); }

 private:
  cudaStream_t stream_ = nullptr;
};

}  // namespace bench
