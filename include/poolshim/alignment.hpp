// The alignments that every resource serves: the powers of two up to max_alignment.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

namespace poolshim {

// What cudaMalloc guarantees. Every block is aligned to it, whatever was asked for.
inline constexpr std::size_t max_alignment = 256;

namespace detail {

inline void check_alignment(std::size_t alignment) {
  if (alignment != 0 && max_alignment % alignment == 0) return;
  throw std::invalid_argument("poolshim: an alignment of " + std::to_string(alignment) +
                              " cannot be served; use a power of two up to " +
                              std::to_string(max_alignment));
}

}  // namespace detail
}  // namespace poolshim
