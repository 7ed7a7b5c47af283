// The numbers that decide when staging pays, and how it runs.
#pragma once

#include <cstddef>

namespace poolshim::copy {

// Smaller copies go to the driver. Not under 4 MiB, where its async copies return without waiting.
inline constexpr std::size_t staging_threshold = std::size_t{16} << 20;

// What one thread copies at a time, and one DMA transfer.
inline constexpr std::size_t slot_size = std::size_t{1} << 20;

// The ring has this many slots for each thread, so that none waits for its next piece, and this
// many more with the device.
inline constexpr std::size_t slots_per_thread = 2;
inline constexpr std::size_t slots_in_flight = 4;

// Threads besides the caller, which drives the device. Fewer than the minimum do not beat the
// driver's own download.
inline constexpr std::size_t min_threads = 4;
inline constexpr std::size_t max_threads = 12;

constexpr std::size_t slots_for(std::size_t threads) {
  return threads * slots_per_thread + slots_in_flight;
}

}  // namespace poolshim::copy
