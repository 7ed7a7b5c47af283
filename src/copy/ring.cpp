#include "copy/ring.hpp"

#include <algorithm>

namespace poolshim::copy {

Ring::Ring(std::shared_ptr<Context> context, Workers& workers)
    : context_(std::move(context)), workers_(workers), slots_(slots_for(workers.count())) {
  transferred_.reserve(slots_);
}

bool Ring::prepare() {
  while (transferred_.size() < slots_) {
    CUevent event = nullptr;
    if (below.event_create(&event, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS) return false;
    transferred_.push_back(event);
  }
  if (memory_ == nullptr && below.mem_host_alloc(&memory_, bytes(), 0) != CUDA_SUCCESS) {
    memory_ = nullptr;
  }
  return memory_ != nullptr && !may_be_in_use_;
}

bool Ring::run(const Transfer& transfer) {
  const std::size_t pieces = (transfer.bytes + slot_size - 1) / slot_size;
  const CUresult result =
      transfer.is_upload ? upload(transfer, pieces) : download(transfer, pieces);
  workers_.wait_for_all();
  if (result == CUDA_SUCCESS) return true;
  may_be_in_use_ = below.stream_synchronize(transfer.stream) != CUDA_SUCCESS;
  return false;
}

Ring::Piece Ring::piece(const Transfer& transfer, std::size_t index) const {
  const std::size_t slot = index % slots_;
  const std::size_t offset = index * slot_size;
  return {slot, static_cast<char*>(memory_) + slot * slot_size, transfer.host + offset,
          transfer.device + offset, std::min(slot_size, transfer.bytes - offset)};
}

// The workers run `lead` pieces ahead of the device.
CUresult Ring::upload(const Transfer& transfer, std::size_t pieces) {
  const std::size_t lead = slots_ - slots_in_flight;
  for (std::size_t step = 0; step < pieces + lead; ++step) {
    if (step >= lead) {
      const Piece full = piece(transfer, step - lead);
      workers_.wait(full.slot);
      CUresult result =
          below.memcpy_h_to_d_async(full.device, full.pinned, full.bytes, transfer.stream);
      if (result == CUDA_SUCCESS) {
        result = below.event_record(transferred_[full.slot], transfer.stream);
      }
      if (result != CUDA_SUCCESS) return result;
    }
    if (step < pieces) {
      const Piece next = piece(transfer, step);
      if (step >= slots_) {
        if (const CUresult result = below.event_synchronize(transferred_[next.slot])) return result;
      }
      workers_.post(next.slot, {next.pinned, next.host, next.bytes});
    }
  }
  return below.event_synchronize(transferred_[(pieces - 1) % slots_]);
}

// The device runs `slots_in_flight` pieces ahead of the workers.
CUresult Ring::download(const Transfer& transfer, std::size_t pieces) {
  for (std::size_t step = 0; step < pieces + slots_in_flight; ++step) {
    if (step >= slots_in_flight) {
      const Piece full = piece(transfer, step - slots_in_flight);
      if (const CUresult result = below.event_synchronize(transferred_[full.slot])) return result;
      workers_.post(full.slot, {full.host, full.pinned, full.bytes, true});
    }
    if (step < pieces) {
      const Piece next = piece(transfer, step);
      workers_.wait(next.slot);
      CUresult result =
          below.memcpy_d_to_h_async(next.pinned, next.device, next.bytes, transfer.stream);
      if (result == CUDA_SUCCESS) {
        result = below.event_record(transferred_[next.slot], transfer.stream);
      }
      if (result != CUDA_SUCCESS) return result;
    }
  }
  return CUDA_SUCCESS;
}

}  // namespace poolshim::copy
