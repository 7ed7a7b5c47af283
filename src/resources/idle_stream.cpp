#include "resources/idle_stream.hpp"

#include <map>
#include <mutex>
#include <utility>

#include "pool/immortal.hpp"
#include "resources/connection.hpp"
#include "resources/private_layers.hpp"

namespace poolshim::resources {
namespace {

// A stream dies with its context, unseen, and the handles of both are reused. Context ids are not.
struct KeptStreams {
  struct Entry {
    unsigned long long context_id = 0;
    CUstream stream = nullptr;
  };
  std::mutex mutex;
  std::map<std::pair<CUcontext, Memory>, Entry> entries;
};

CUresult create(CUstream* stream) {
  const CUresult result = call<&Driver::stream_create>(stream, CU_STREAM_NON_BLOCKING);
  if (result == CUDA_SUCCESS) private_layers::note_new_stream(*stream);
  return result;
}

}  // namespace

IdleStream::IdleStream(Memory memory) : result_(find(memory)) {
  is_relaxed_ = call<&Driver::thread_exchange_stream_capture_mode>(&capture_mode_) == CUDA_SUCCESS;
}

IdleStream::~IdleStream() {
  if (is_temporary_) call<&Driver::stream_destroy>(stream_);
  if (is_relaxed_) call<&Driver::thread_exchange_stream_capture_mode>(&capture_mode_);
}

CUresult IdleStream::find(Memory memory) {
  // Drivers before CUDA 12 have no context ids, so nothing can be kept.
  if (table().ctx_get_id == nullptr) {
    const CUresult result = create(&stream_);
    is_temporary_ = result == CUDA_SUCCESS;
    return result;
  }

  CUcontext context = nullptr;
  unsigned long long id = 0;
  if (const CUresult result = call<&Driver::ctx_get_current>(&context)) return result;
  if (const CUresult result = call<&Driver::ctx_get_id>(context, &id)) return result;

  auto& kept = immortal<KeptStreams>();
  const std::lock_guard lock(kept.mutex);
  KeptStreams::Entry& entry = kept.entries[{context, memory}];
  if (entry.stream == nullptr || entry.context_id != id) {
    if (const CUresult result = create(&stream_)) return result;
    entry = {id, stream_};
  }
  stream_ = entry.stream;
  return CUDA_SUCCESS;
}

CUresult IdleStream::drain() const {
  const CUresult result = call<&Driver::stream_query>(stream_);
  return result == CUDA_ERROR_NOT_READY ? call<&Driver::stream_synchronize>(stream_) : result;
}

}  // namespace poolshim::resources
