#include "copy/repair.hpp"

#include <fmt/format.h>

#include <new>
#include <string>

#include "log/log.hpp"

namespace poolshim::copy {
namespace {

// Saturates, so that an absurd shape cannot wrap around and seem to fit.
std::size_t multiply_add(std::size_t count, std::size_t size, std::size_t rest) {
  std::size_t sum = 0;
  const bool overflows =
      __builtin_mul_overflow(count, size, &sum) || __builtin_add_overflow(sum, rest, &sum);
  return overflows ? SIZE_MAX : sum;
}

std::size_t last_of(std::size_t first, std::size_t count) {
  return multiply_add(1, first, count == 0 ? 0 : count - 1);
}

// `to_rows` and `from_rows` come before the last plane.
template <class Shape>
Sides sides_after(const Shape& copy, std::size_t to_rows, std::size_t from_rows) {
  const auto side = [&](CUmemorytype type, const void* host, CUdeviceptr device, std::size_t x,
                        std::size_t y, std::size_t pitch, std::size_t rows) {
    const std::size_t last_row = multiply_add(1, rows, last_of(y, copy.Height));
    return Side{type, type == CU_MEMORYTYPE_HOST ? address_of(host) : device,
                multiply_add(last_row, pitch, multiply_add(1, x, copy.WidthInBytes))};
  };
  return {side(copy.dstMemoryType, copy.dstHost, copy.dstDevice, copy.dstXInBytes, copy.dstY,
               copy.dstPitch, to_rows),
          side(copy.srcMemoryType, copy.srcHost, copy.srcDevice, copy.srcXInBytes, copy.srcY,
               copy.srcPitch, from_rows)};
}

// A side, and what is really there.
struct End {
  Side side;
  Pointer pointer;

  [[nodiscard]] bool is_known() const { return pointer.memory != Memory::unknown; }
  [[nodiscard]] bool overruns() const { return side.reach > pointer.room; }
  [[nodiscard]] bool is_default_kind() const { return side.named_as == CU_MEMORYTYPE_UNIFIED; }
  [[nodiscard]] bool has_valid_kind() const {
    return is_default_kind() || side.named_as == CU_MEMORYTYPE_HOST ||
           side.named_as == CU_MEMORYTYPE_DEVICE;
  }
  [[nodiscard]] bool is_sound() const { return has_valid_kind() && is_known() && !overruns(); }
  [[nodiscard]] bool is_false_device() const {
    return side.named_as == CU_MEMORYTYPE_DEVICE && !is_known() && side.address != 0;
  }
};

std::string what_is(const Pointer& pointer) {
  switch (pointer.memory) {
    case Memory::device: return fmt::format("memory of device {}", pointer.device);
    case Memory::managed: return "managed memory";
    case Memory::pinned: return "pinned memory";
    case Memory::host_pool: return "host-pool memory";
    default: return pointer.address == 0 ? "null" : "pageable or unknown to CUDA";
  }
}

std::string_view naming_of(const Side& side) {
  switch (side.named_as) {
    case CU_MEMORYTYPE_HOST: return ", given as host memory,";
    case CU_MEMORYTYPE_DEVICE: return ", given as device memory,";
    case CU_MEMORYTYPE_UNIFIED: return "";
    default: return ", given with an invalid memory type,";
  }
}

std::string account_of(const End& end) {
  std::string text =
      fmt::format("{:#x}{} is {}", end.side.address, naming_of(end.side), what_is(end.pointer));
  if (end.overruns()) {
    text += fmt::format(" and overruns its allocation ({} bytes needed, at most {} there)",
                        end.side.reach, end.pointer.room);
  }
  return text;
}

std::string_view advice_on(const End& to, const End& from) {
  if (to.overruns() || from.overruns()) return "check the size";
  if (to.is_false_device() || from.is_false_device()) {
    return "check the direction, the order of the arguments, and that the memory is not freed";
  }
  return "check the pointers, sizes and pitches";
}

// A loop that repeats one mistake at many addresses gets one warning.
void warn(std::string_view call, const End& to, const End& from, bool repaired) {
  const std::string ends =
      fmt::format("the source {}; the destination {}", account_of(from), account_of(to));
  if (repaired) {
    log::warning(call,
                 fmt::format("the driver refused a copy for its direction, so it was made with "
                             "the default kind: {}; pass cudaMemcpyDefault to avoid the retry",
                             ends),
                 "repaired copy");
    return;
  }
  log::warning(
      call, fmt::format("the driver refused a copy as invalid: {}; {}", ends, advice_on(to, from)),
      fmt::format("{} {} to {} {}", what_is(from.pointer), from.overruns(), what_is(to.pointer),
                  to.overruns()));
}

}  // namespace

Sides sides_of(const CUDA_MEMCPY2D& copy) { return sides_after(copy, 0, 0); }

Sides sides_of(const CUDA_MEMCPY3D& copy) {
  return sides_after(copy, multiply_add(last_of(copy.dstZ, copy.Depth), copy.dstHeight, 0),
                     multiply_add(last_of(copy.srcZ, copy.Depth), copy.srcHeight, 0));
}

CUresult repair(const Queries& queries, std::string_view call, const Sides& sides,
                const std::function<CUresult()>& retry) {
  CUresult result = CUDA_ERROR_INVALID_VALUE;
  if (sides.to.named_as == CU_MEMORYTYPE_ARRAY || sides.from.named_as == CU_MEMORYTYPE_ARRAY) {
    return result;
  }
  const End to{sides.to, queries.describe(sides.to.address)};
  const End from{sides.from, queries.describe(sides.from.address)};

  // The default kind takes any unknown address for pageable memory, and would crash on a stale one.
  // Nor would it see an overrun of one of our blocks, which are parts of larger allocations.
  if (to.is_sound() && from.is_sound() && !(to.is_default_kind() && from.is_default_kind())) {
    result = retry();
  }
  try {
    if (result == CUDA_SUCCESS || result == CUDA_ERROR_INVALID_VALUE) {
      warn(call, to, from, result == CUDA_SUCCESS);
    }
  } catch (const std::bad_alloc&) {
    // The copy's result matters more than its warning.
  }
  return result;
}

}  // namespace poolshim::copy
