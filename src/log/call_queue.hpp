// Holds `call` events between their formatting and their writing.
#pragma once

#include <pthread.h>

#include <mutex>
#include <string>
#include <string_view>

namespace poolshim::log {

// Thread-safe. Its lock is never held over a write, so threads go on adding while one flushes.
class CallQueue {
 public:
  // Returns whether the caller must flush. Every batch asks one thread to, so a slow sink holds
  // up the threads and the queue stays bounded.
  bool add(std::string_view line) {
    const std::lock_guard guard(*this);
    const std::size_t batches = lines_.size() / batch_bytes;
    lines_ += line;
    return lines_.size() / batch_bytes != batches;
  }

  // Moves the lines into `batch`, whose storage takes their place.
  void take(std::string& batch) {
    batch.clear();
    const std::lock_guard guard(*this);
    lines_.swap(batch);
  }

  // Held across a fork.
  void lock() { pthread_mutex_lock(&mutex_); }
  void unlock() { pthread_mutex_unlock(&mutex_); }

 private:
  static constexpr std::size_t batch_bytes = std::size_t{64} << 10;

  // Spins briefly before it sleeps: it is held for one short copy, and a sleep costs far more.
  pthread_mutex_t mutex_ = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
  std::string lines_;
};

}  // namespace poolshim::log
