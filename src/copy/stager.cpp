#include "copy/stager.hpp"

#include <pthread.h>

#include <cerrno>
#include <optional>

#include "system/mappings.hpp"

namespace poolshim::copy {
namespace {

// A cancelled thread would leave the workers writing to its memory.
class Undisturbed {
 public:
  Undisturbed() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state_); }
  Undisturbed(const Undisturbed&) = delete;
  Undisturbed& operator=(const Undisturbed&) = delete;
  ~Undisturbed() {
    pthread_setcancelstate(cancel_state_, nullptr);
    errno = errno_;
  }

 private:
  int errno_ = errno;
  int cancel_state_ = PTHREAD_CANCEL_ENABLE;
};

// The driver has no query for a range. A registered island between two probes does no harm, as the
// CPU can copy it too.
bool is_pageable(const Queries& queries, const Side& side, bool write) {
  const auto is_unknown = [&](std::size_t offset) {
    return queries.describe(side.address + offset).memory == Memory::unknown;
  };
  if (side.named_as == CU_MEMORYTYPE_DEVICE || !is_unknown(0) || !is_unknown(side.reach - 1) ||
      !is_accessible(side.address, side.reach, write)) {
    return false;
  }
  for (std::size_t offset = slot_size; offset < side.reach; offset += slot_size) {
    if (!is_unknown(offset)) return false;
  }
  return true;
}

// A reserved address range may have holes, and parts on several devices.
bool is_on_device(const Queries& queries, const Side& side, int device) {
  if (side.named_as == CU_MEMORYTYPE_HOST) return false;
  for (std::size_t offset = 0; offset < side.reach;) {
    const Pointer part = queries.describe(side.address + offset);
    CUdeviceptr base = 0;
    std::size_t size = 0;
    if (part.memory != Memory::device || part.device != device || part.room < side.reach - offset ||
        queries.range(&base, &size, part.address) != CUDA_SUCCESS || base + size <= part.address) {
      return false;
    }
    offset = base + size - side.address;
  }
  return true;
}

std::optional<Transfer> plan(const Queries& queries, const Sides& sides, CUstream stream,
                             int device) {
  const bool is_upload = is_on_device(queries, sides.to, device);
  if (!is_upload && !is_on_device(queries, sides.from, device)) return std::nullopt;
  const Side& host = is_upload ? sides.from : sides.to;
  if (!is_pageable(queries, host, !is_upload)) return std::nullopt;
  return Transfer{is_upload, reinterpret_cast<char*>(host.address),
                  (is_upload ? sides.to : sides.from).address, host.reach, stream};
}

// The first query also fails for the legacy stream while a blocking stream is being captured.
bool runs_in(CUstream stream, const Context& context) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
  CUcontext owner = nullptr;
  return below.stream_is_capturing(stream, &status) == CUDA_SUCCESS &&
         status == CU_STREAM_CAPTURE_STATUS_NONE &&
         below.stream_get_ctx(stream, &owner) == CUDA_SUCCESS && owner == context.handle;
}

// Only the wait for the stream follows the context's choice between spinning and sleeping. Only the
// event comes after the legacy stream's work, as the copy would.
bool wait_for_earlier_work(CUstream stream) {
  CUevent event = nullptr;
  if (below.event_create(&event, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS) return false;
  const bool done = below.event_record(event, stream) == CUDA_SUCCESS &&
                    below.stream_synchronize(stream) == CUDA_SUCCESS &&
                    below.event_synchronize(event) == CUDA_SUCCESS;
  below.event_destroy(event);
  return done;
}

}  // namespace

std::size_t Stager::stage(const Queries& queries, const Sides& sides, CUstream stream,
                          const std::shared_ptr<Context>& context) {
  const Undisturbed undisturbed;
  if (!runs_in(stream, *context)) return 0;
  const std::optional<Transfer> transfer = plan(queries, sides, stream, context->device);
  if (!transfer) return 0;

  const RelaxedCapture relaxed;
  if (!wait_for_earlier_work(stream)) return 0;
  const std::unique_lock turn(turn_, std::try_to_lock);
  const ContextUse alive(*context);
  Ring* const ring = turn && alive ? ring_for(context) : nullptr;
  return ring != nullptr && ring->run(*transfer) ? ring->bytes() : 0;
}

Ring* Stager::ring_for(const std::shared_ptr<Context>& context) {
  if (workers_.count() < min_threads) workers_.start(threads_for(usable_cpus()));
  if (workers_.count() < min_threads) return nullptr;

  rings_.remove_if([](const Ring& ring) { return ring.context().dead.load(); });
  const auto found = std::find_if(rings_.begin(), rings_.end(), [&](const Ring& ring) {
    return &ring.context() == context.get();
  });
  Ring& ring = found != rings_.end() ? *found : rings_.emplace_back(context, workers_);
  return ring.prepare() ? &ring : nullptr;
}

}  // namespace poolshim::copy
