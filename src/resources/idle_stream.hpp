// A stream of the current context that gets only allocations and frees, so that waiting for it
// waits for none of the program's work. While one is in scope, this thread's calls disturb no open
// capture. Threads may share the stream.
#pragma once

#include "driver/driver.hpp"

namespace poolshim::resources {

// A full device pool may make its stream wait for a pending free, so host memory has its own.
enum class Memory { device, host };

class IdleStream {
 public:
  explicit IdleStream(Memory memory);
  IdleStream(const IdleStream&) = delete;
  IdleStream& operator=(const IdleStream&) = delete;
  ~IdleStream();

  [[nodiscard]] CUresult result() const { return result_; }
  [[nodiscard]] CUstream get() const { return stream_; }

  // Returns once the stream is done. As a rule that takes no synchronisation, at which pools
  // shrink.
  [[nodiscard]] CUresult drain() const;

 private:
  CUresult find(Memory memory);

  CUstream stream_ = nullptr;
  bool is_temporary_ = false;
  CUstreamCaptureMode capture_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool is_relaxed_ = false;
  CUresult result_;
};

}  // namespace poolshim::resources
