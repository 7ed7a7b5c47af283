// A stream parameter. It converts from cudaStream_t, from CUstream, and from anything whose get()
// returns one, such as cuda::stream_ref. It does not own the stream.
//
// Stream 0 means what it means to the runtime in the file where the conversion is compiled: the
// per-thread stream under `--default-stream per-thread`, and the legacy stream otherwise.
//
// Two views are equal when they hold the same handle, after that choice.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "poolshim/detail/abi.h"

namespace poolshim {
namespace detail {

// The values of cudaStreamLegacy and cudaStreamPerThread.
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
constexpr std::uintptr_t default_stream = 2;
#else
constexpr std::uintptr_t default_stream = 1;
#endif

template <class Wrapper>
using if_wraps_stream =
    std::enable_if_t<std::is_same_v<decltype(std::declval<const Wrapper&>().get()), CUstream_st*>>;

}  // namespace detail

class stream_view {
 public:
  // The default stream is a template argument so that the linker keeps apart the constructors of
  // files that disagree about it.
  template <std::uintptr_t Default = detail::default_stream>
  stream_view(CUstream_st* stream) noexcept : stream_(resolve(stream, Default)) {}

  template <class Wrapper, std::uintptr_t Default = detail::default_stream,
            class = detail::if_wraps_stream<Wrapper>>
  stream_view(const Wrapper& stream) noexcept : stream_(resolve(stream.get(), Default)) {}

  // Never null.
  [[nodiscard]] CUstream_st* get() const noexcept { return stream_; }

  friend bool operator==(stream_view left, stream_view right) noexcept {
    return left.stream_ == right.stream_;
  }
  friend bool operator!=(stream_view left, stream_view right) noexcept { return !(left == right); }

 private:
  static CUstream_st* resolve(CUstream_st* stream, std::uintptr_t if_null) noexcept {
    return stream != nullptr ? stream : reinterpret_cast<CUstream_st*>(if_null);
  }

  CUstream_st* stream_;
};

static_assert(std::is_trivially_copyable_v<stream_view>);

}  // namespace poolshim
