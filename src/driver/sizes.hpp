// The sizes of allocations whose layout only the driver knows. They saturate instead of wrapping.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "driver/cuda_api.hpp"

namespace poolshim {

inline std::size_t product(std::size_t left, std::size_t right) {
  std::size_t result = 0;
  return __builtin_mul_overflow(left, right, &result) ? SIZE_MAX : result;
}

// Asking the driver would mean freeing a block that turns out too large, which waits for the
// device.
inline std::size_t pitched_bytes(std::size_t width, std::size_t height) {
  constexpr std::size_t alignment = 512;
  const std::size_t pitch = product(width / alignment + (width % alignment != 0), alignment);
  return product(pitch, height);
}

// Compressed and video formats count as one byte.
inline std::size_t element_bytes(CUarray_format format, unsigned channels) {
  const auto is_within = [format](CUarray_format first, CUarray_format last) {
    return format >= first && format <= last;
  };
  if (format == CU_AD_FORMAT_UNSIGNED_INT32 || format == CU_AD_FORMAT_SIGNED_INT32 ||
      format == CU_AD_FORMAT_FLOAT) {
    return std::size_t{4} * channels;
  }
  if (format == CU_AD_FORMAT_UNSIGNED_INT16 || format == CU_AD_FORMAT_SIGNED_INT16 ||
      format == CU_AD_FORMAT_HALF ||
      is_within(CU_AD_FORMAT_UNORM_INT16X1, CU_AD_FORMAT_UNORM_INT16X4) ||
      is_within(CU_AD_FORMAT_SNORM_INT16X1, CU_AD_FORMAT_SNORM_INT16X4)) {
    return std::size_t{2} * channels;
  }
  const bool has_byte_channels = format == CU_AD_FORMAT_UNSIGNED_INT8 ||
                                 format == CU_AD_FORMAT_SIGNED_INT8 ||
                                 is_within(CU_AD_FORMAT_UNORM_INT8X1, CU_AD_FORMAT_UNORM_INT8X4) ||
                                 is_within(CU_AD_FORMAT_SNORM_INT8X1, CU_AD_FORMAT_SNORM_INT8X4);
  return has_byte_channels ? channels : 1;
}

inline std::size_t array_bytes(const CUDA_ARRAY3D_DESCRIPTOR& shape, unsigned levels = 1) {
  // Their memory comes later, from cuMemCreate.
  if ((shape.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) != 0) return 0;
  const bool has_layers = (shape.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP)) != 0;
  std::size_t width = shape.Width;
  std::size_t height = std::max<std::size_t>(shape.Height, 1);
  std::size_t depth = std::max<std::size_t>(shape.Depth, 1);
  std::size_t elements = 0;
  for (unsigned level = 0; level < std::max(levels, 1U); ++level) {
    elements += std::min(product(product(width, height), depth), SIZE_MAX - elements);
    if (width <= 1 && height == 1 && (has_layers || depth == 1)) break;
    width = std::max<std::size_t>(width / 2, 1);
    height = std::max<std::size_t>(height / 2, 1);
    if (!has_layers) depth = std::max<std::size_t>(depth / 2, 1);
  }
  return product(elements, element_bytes(shape.Format, shape.NumChannels));
}

inline std::size_t array_bytes(const CUDA_ARRAY_DESCRIPTOR& flat) {
  return array_bytes({flat.Width, flat.Height, 0, flat.Format, flat.NumChannels, 0}, 1);
}

}  // namespace poolshim
