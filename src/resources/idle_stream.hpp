// A stream of the current context that gets only allocations and frees, so that waiting for it
// waits for none of the program's work. While one is in scope, this thread's calls disturb no open
// capture. No other thread has the stream meanwhile, since a full pool may make it wait for a free.
#pragma once

#include "driver/driver.hpp"

namespace poolshim::resources {

class IdleStream {
 public:
  IdleStream();
  IdleStream(const IdleStream&) = delete;
  IdleStream& operator=(const IdleStream&) = delete;
  ~IdleStream();

  [[nodiscard]] CUresult result() const { return result_; }
  [[nodiscard]] CUstream get() const { return stream_; }

  // Returns once the stream is done. As a rule that takes no synchronisation, at which pools
  // shrink.
  [[nodiscard]] CUresult drain() const;

  // For a stream that may still be waiting, and so must not be used again.
  void discard() { context_ = nullptr; }

 private:
  CUresult find();

  CUstream stream_ = nullptr;
  CUcontext context_ = nullptr;  // Null if the stream cannot be kept.
  unsigned long long context_id_ = 0;
  CUstreamCaptureMode capture_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool is_relaxed_ = false;
  CUresult result_;
};

}  // namespace poolshim::resources
