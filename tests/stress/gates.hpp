// Holds streams back. Gates are numbered from 1 and open in that order. Thread-safe.
#pragma once

#include <cuda.h>

#include <atomic>
#include <cstdint>

namespace stress {

using Gate = std::uint32_t;

class Gates {
 public:
  // The gates' word is pinned memory, which dies with its context.
  void attach();
  void detach();

  void close_on(CUstream stream);
  void open_through(Gate gate);
  void open_oldest() { open_through(last_opened() + 1); }
  void open_all() { open_through(newest()); }

  [[nodiscard]] Gate newest() const { return newest_.load(std::memory_order_relaxed); }
  [[nodiscard]] Gate last_opened() const;
  [[nodiscard]] bool any_closed() const { return last_opened() < newest(); }

 private:
  Gate* word_ = nullptr;
  CUdeviceptr device_word_ = 0;
  std::atomic<Gate> newest_{0};
};

}  // namespace stress
