#include "system/mappings.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "system/text_file.hpp"

namespace poolshim {
namespace {

constexpr int populate_write = 23;  // MADV_POPULATE_WRITE, which older headers lack.

// Managed memory and mapped device memory are among these.
bool maps_a_device(std::string_view line) {
  const std::string_view path = line.substr(std::min(line.find('/'), line.size()));
  return path.starts_with("/dev/") && !path.starts_with("/dev/shm/") &&
         !path.starts_with("/dev/zero") && !path.starts_with("/dev/hugepages");
}

}  // namespace

bool is_accessible(std::uintptr_t address, std::size_t bytes, bool write) {
  if (bytes > UINTPTR_MAX - address) return false;
  const std::uintptr_t end = address + bytes;
  TextFile maps("/proc/self/maps");
  while (auto line = maps.next_line()) {
    const std::uintptr_t from = number_in(take_field(*line, '-'), 16);
    const std::uintptr_t to = number_in(take_field(*line), 16);
    if (to <= address) continue;
    if (from > address || !line->starts_with(write ? "rw" : "r") || maps_a_device(*line)) break;
    if (to >= end) return true;
    address = to;
  }
  return false;
}

void populate(void* address, std::size_t bytes) {
  const auto page = static_cast<std::uintptr_t>(getpagesize());
  const auto start = reinterpret_cast<std::uintptr_t>(address);
  // A page in the middle, since a neighbouring piece or malloc may have touched those at the ends.
  unsigned char resident = 0;
  auto* const middle = reinterpret_cast<void*>((start + bytes / 2) / page * page);
  if (mincore(middle, 1, &resident) != 0 || (resident & 1) != 0) return;
  madvise(reinterpret_cast<void*>(start / page * page), start % page + bytes, populate_write);
}

}  // namespace poolshim
