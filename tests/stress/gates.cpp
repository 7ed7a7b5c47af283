#include "gates.hpp"

#include <algorithm>

#include "report.hpp"

namespace stress {

void Gates::attach() {
  void* memory = nullptr;
  MUST(cuMemHostAlloc(&memory, sizeof(Gate), CU_MEMHOSTALLOC_DEVICEMAP));
  MUST(cuMemHostGetDevicePointer(&device_word_, memory, 0));
  word_ = static_cast<Gate*>(memory);
  *word_ = newest();
}

void Gates::detach() {
  open_all();
  MUST(cuMemFreeHost(word_));
  word_ = nullptr;
}

void Gates::close_on(CUstream stream) {
  constexpr Gate most_closed = 8;
  const Gate gate = newest_.fetch_add(1, std::memory_order_relaxed) + 1;
  if (gate > most_closed) open_through(gate - most_closed);
  MUST(cuStreamWaitValue32(stream, device_word_, gate, CU_STREAM_WAIT_VALUE_GEQ));
}

void Gates::open_through(Gate gate) {
  gate = std::min(gate, newest());
  for (Gate opened = last_opened(); opened < gate;) {
    if (std::atomic_ref(*word_).compare_exchange_weak(opened, gate, std::memory_order_relaxed)) {
      return;
    }
  }
}

Gate Gates::last_opened() const {
  return word_ != nullptr ? std::atomic_ref(*word_).load(std::memory_order_relaxed) : newest();
}

}  // namespace stress
