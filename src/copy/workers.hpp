// The threads that move bytes between the program's memory and the ring. They make no CUDA call,
// allocate nothing, block every signal and sleep when idle. They never end, so once started this
// must never be destroyed.
//
// One thread at a time may call it.
#pragma once

#include <array>
#include <condition_variable>
#include <cstddef>
#include <mutex>

#include "copy/tuning.hpp"

namespace poolshim::copy {

class Workers {
 public:
  struct Task {
    void* to = nullptr;
    const void* from = nullptr;
    std::size_t bytes = 0;
    bool may_fault = false;  // The destination is the program's.
  };

  // Starts threads until there are `count`, or the system refuses.
  void start(std::size_t count);
  [[nodiscard]] std::size_t count() const { return count_; }

  // Tasks start in the order of their posting. A slot has at most one.
  void post(std::size_t slot, const Task& task);
  // Returns when the slot has no task.
  void wait(std::size_t slot);
  void wait_for_all();

 private:
  static constexpr std::size_t max_slots = slots_for(max_threads);

  [[noreturn]] void serve();

  std::size_t count_ = 0;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  std::array<Task, max_slots> tasks_{};  // By slot; no bytes where there is none.
  std::array<std::size_t, max_slots> queue_{};
  std::size_t head_ = 0;
  std::size_t tail_ = 0;
};

}  // namespace poolshim::copy
