// One life of a context or a stream, and the calls that our own work makes on them.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "driver/below.hpp"
#include "system/locks.hpp"
#include "track/timeline.hpp"

namespace poolshim {

// One life of a context. The driver reuses handles, and a primary context keeps its handle through
// a reset, so the next life gets another Context.
struct Context {
  Context(CUcontext context, int ordinal) : handle(context), device(ordinal) {}

  // Waits out a call that may be ending the context.
  bool survives() {
    const std::shared_lock waited(life);
    return !dead;
  }

  const CUcontext handle;
  const int device;
  // Held exclusively across each driver call that may end the context.
  Ranked<Rank::context_life, std::shared_mutex> life;
  std::atomic<bool> dead{false};
  // Ours, for giving cached blocks back without a wait. It ends with the context.
  std::atomic<CUstream> release_stream{nullptr};
};

// Keeps a context alive while its events, streams or memory are used on behalf of a call that the
// program did not make in it. Never blocks: it is false if the context is dead or may be dying.
class ContextUse {
 public:
  explicit ContextUse(Context& context)
      : lock_(context.life, std::try_to_lock), usable_(lock_.owns_lock() && !context.dead) {}
  explicit operator bool() const { return usable_; }

 private:
  std::shared_lock<decltype(Context::life)> lock_;
  bool usable_;
};

// Runs `call`, a driver call that a capture elsewhere would forbid, in `context`.
template <class Call>
CUresult call_in(const Context& context, Call call) {
  const RelaxedCapture relaxed;
  const CurrentContext current(below, context.handle);
  return current.result() != CUDA_SUCCESS ? current.result() : call();
}

// One life of a stream. For the default streams, that is one per context, or per context and
// thread.
struct Stream {
  std::uint64_t id = 0;  // Never repeats.
  CUstream handle = nullptr;
  std::shared_ptr<Context> context;
  // Its work and its events come after the legacy stream's earlier work. Also true if not known.
  bool blocking = true;
  // The program's own calls on it pass through us. False in standalone mode.
  bool watched = true;
  std::shared_ptr<Timeline> timeline = nullptr;
};

// Asks the driver. The stream may not be capturing, and counts as blocking after a failure.
inline bool is_non_blocking(CUstream handle) {
  unsigned flags = CU_STREAM_DEFAULT;
  return !is_default_stream(handle) && below.stream_get_flags(handle, &flags) == CUDA_SUCCESS &&
         (flags & CU_STREAM_NON_BLOCKING) != 0;
}

// Marks a free on the stream. On a blocking stream the driver's free, like the event, comes after
// the legacy stream's earlier work. But recording alone does not hold the stream itself back, and
// the program could then synchronise it and use a reused block too early.
inline CUresult record_free(CUevent event, const Stream& stream) {
  if (const CUresult result = below.event_record(event, stream.handle)) return result;
  const bool follows_legacy =
      stream.blocking && stream.handle != CU_STREAM_LEGACY && !is_non_blocking(stream.handle);
  return follows_legacy ? below.stream_wait_event(stream.handle, event, 0) : CUDA_SUCCESS;
}

// For any thread, while no capture is open. The legacy stream answers for the per-thread ones.
inline bool is_idle(const Stream& stream) {
  CUstream handle = is_default_stream(stream.handle) ? CU_STREAM_LEGACY : stream.handle;
  return call_in(*stream.context, [&] { return below.stream_query(handle); }) == CUDA_SUCCESS;
}

inline CUresult create_event(const Context& context, CUevent* event) {
  return call_in(context, [&] { return below.event_create(event, CU_EVENT_DISABLE_TIMING); });
}

}  // namespace poolshim
