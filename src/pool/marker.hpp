// A one-off event, for memory that is given up outside a pool's lanes.
#pragma once

#include <utility>

#include "pool/context.hpp"

namespace poolshim {

// The event is destroyed when it is seen to have passed, so a marker must be kept until then.
class Marker {
 public:
  // Only inside the program's own call on the stream.
  CUresult record(const Stream& stream) {
    CUevent event = nullptr;
    if (const CUresult result = create_event(*stream.context, &event)) return result;
    if (const CUresult result = below.event_record(event, stream.handle)) {
      below.event_destroy(event);
      return result;
    }
    context_ = stream.context;
    event_ = event;
    return CUDA_SUCCESS;
  }

  // Call it in relaxed capture mode. Work ends with its context; a failed query proves nothing.
  bool has_passed() {
    if (event_ == nullptr) return true;
    const ContextUse use(*context_);
    if (!use) return context_->dead;
    if (below.event_query(event_) != CUDA_SUCCESS) return false;
    below.event_destroy(std::exchange(event_, nullptr));
    return true;
  }

 private:
  std::shared_ptr<Context> context_;
  CUevent event_ = nullptr;
};

}  // namespace poolshim
