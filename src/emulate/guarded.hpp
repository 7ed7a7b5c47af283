// State that the parts of this layer share between threads.
#pragma once

#include <pthread.h>

#include <mutex>

namespace poolshim::emulate {

// The process's one T, behind a lock under which nothing else may be locked or called. It is never
// destroyed, and a fork leaves it whole, because a child's calls still pass through this layer.
template <typename T>
class Guarded {
 public:
  // Before any other thread can use it.
  static void create() {
    if (value_ != nullptr) return;
    value_ = new T();
    const auto unlock = [] { mutex_.unlock(); };
    pthread_atfork([] { mutex_.lock(); }, unlock, unlock);
  }

  T& operator*() const { return *value_; }
  T* operator->() const { return value_; }

 private:
  static inline constinit T* value_ = nullptr;
  static inline constinit std::mutex mutex_;
  const std::lock_guard<std::mutex> lock_{mutex_};
};

}  // namespace poolshim::emulate
