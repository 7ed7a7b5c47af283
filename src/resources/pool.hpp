// A device or pinned pool of the resources, over a pool of the table's. The public headers give the
// contracts. Thread-safe between open() and close().
#pragma once

#include <cstddef>

#include "driver/driver.hpp"

namespace poolshim::resources {

enum class Memory { device, host };

class Pool {
 public:
  // For host memory, `device` is only where a thread with no context makes its calls.
  Pool(Memory memory, int device, std::size_t release_threshold)
      : memory_(memory), device_(device), release_threshold_(release_threshold) {}

  CUresult open(std::size_t initial_size, std::size_t max_size);
  CUresult close();

  CUresult allocate(CUdeviceptr* address, std::size_t bytes, CUstream stream) const;
  CUresult free(CUdeviceptr address, CUstream stream) const;
  CUresult allocate_sync(CUdeviceptr* address, std::size_t bytes) const;
  CUresult free_sync(CUdeviceptr address) const;

  CUresult trim_to(std::size_t bytes) const;
  CUresult read(CUmemPool_attribute statistic, std::size_t* bytes) const;

 private:
  template <class Action>
  CUresult at_home(Action action) const;
  template <class Action>
  CUresult on_stream(CUstream stream, Action action) const;

  CUresult create(std::size_t max_size);
  CUresult configure() const;
  CUresult reserve(std::size_t bytes) const;
  CUresult release_idle(std::size_t keep) const;
  CUresult allocate_on_idle_stream(CUdeviceptr* address, std::size_t bytes) const;

  const Memory memory_;
  const int device_;
  const std::size_t release_threshold_;
  CUmemoryPool handle_ = nullptr;
};

}  // namespace poolshim::resources
