// Entry points that move bytes: copies, memsets, and the words that streams wait for and write.
#include <cstring>

#include "graph.hpp"

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

namespace sim {
namespace {

// From this size an asynchronous copy from pageable memory waits for its stream.
constexpr std::size_t staging_limit = 4 * mebibyte;

struct Shape {
  std::size_t width;
  std::size_t height = 1;
  std::size_t depth = 1;

  std::size_t bytes() const { return width * height * depth; }
};

struct Side {
  CUmemorytype named_as;
  CUdeviceptr address;
  std::size_t pitch = 0;
  std::size_t slice = 0;

  CUdeviceptr row(const Shape& shape, std::size_t index) const {
    return address + index / shape.height * slice + index % shape.height * pitch;
  }
};

struct Copy {
  Side to;
  Side from;
  Shape shape;
};

enum class Place { pageable, host, device };

// The simulator's arrays have no contents.
[[noreturn]] void refuse_array() { refuse(CUDA_ERROR_NOT_SUPPORTED); }

// What the driver checks before it accepts a pointer. A graph may name a block not yet allocated.
Place locate(const Side& side, const Shape& shape, bool for_graph) {
  if (side.named_as == CU_MEMORYTYPE_ARRAY) refuse_array();
  require(side.named_as >= CU_MEMORYTYPE_HOST && side.named_as <= CU_MEMORYTYPE_UNIFIED);
  require(shape.width < absurd_size && (shape.height == 1 || side.pitch >= shape.width));
  const bool as_device = side.named_as == CU_MEMORYTYPE_DEVICE;
  const CUdeviceptr end = side.row(shape, shape.height * shape.depth - 1) + shape.width;
  if (const Region* region = region_containing(side.address);
      region && (region->mapped || for_graph)) {
    require(!(as_device && region->kind == Kind::pool && region->on_host));
    require(spans(*region, side.address, end - side.address));
    return region->on_host ? Place::host : Place::device;
  }
  if (!as_device && is_pageable(side.address)) return Place::pageable;
  if (is_released(side.address)) {
    report_violation("access: %s at %#llx, which is freed or unmapped", current_call().name,
                     side.address);
  }
  refuse(CUDA_ERROR_INVALID_VALUE);
}

void add_rows(Work& work, const Side& side, const Shape& shape, bool write, Engine engine) {
  for (std::size_t index = 0; index < shape.height * shape.depth; ++index) {
    const CUdeviceptr row = side.row(shape, index);
    if (index > 0 && work.accesses.back().address + work.accesses.back().bytes == row) {
      work.accesses.back().bytes += shape.width;
    } else {
      work.accesses.push_back({row, shape.width, write, engine});
    }
  }
}

void move_bytes(const Copy& copy) {
  const Shape& shape = copy.shape;
  for (std::size_t index = 0; index < shape.height * shape.depth; ++index) {
    std::memmove(pointer_to(copy.to.row(shape, index)), pointer_to(copy.from.row(shape, index)),
                 shape.width);
  }
}

Work work_for(const Copy& copy, Place to, Place from) {
  Work work{.type = CU_GRAPH_NODE_TYPE_MEMCPY, .run = [copy] { move_bytes(copy); }};
  if (from != Place::pageable) add_rows(work, copy.from, copy.shape, false, Engine::copy);
  if (to != Place::pageable) add_rows(work, copy.to, copy.shape, true, Engine::copy);
  return work;
}

// Reads the source now, so that the program may reuse it when the call returns.
std::function<void()> staged(const Copy& copy) {
  const Shape& shape = copy.shape;
  auto buffer = std::make_shared<std::vector<char>>(shape.bytes());
  const Side packed{CU_MEMORYTYPE_HOST, address_of(buffer->data()), shape.width,
                    shape.width * shape.height};
  move_bytes({packed, copy.from, shape});
  return [buffer, rest = Copy{copy.to, packed, shape}] { move_bytes(rest); };
}

void enqueue_and_maybe_wait(Stream& stream, Work work, bool wait) {
  enqueue(stream, std::move(work));
  if (wait && !stream.capture) finish(*stream.context, pending_work(stream));
}

// Only memsets heed the attribute on a pool's block.
bool syncs_memops(CUdeviceptr address, bool is_copy = true) {
  const Region* const region = region_containing(address);
  return region && region->sync_memops && region->kind != Kind::mapping &&
         !(is_copy && (region->kind == Kind::pool || region->kind == Kind::graph));
}

void start_copy(const Copy& copy, Stream& stream, bool async) {
  if (copy.shape.bytes() == 0) return;
  const bool captured = stream.capture != nullptr;
  const Place to = locate(copy.to, copy.shape, captured);
  const Place from = locate(copy.from, copy.shape, captured);
  Work work = work_for(copy, to, from);
  bool wait = to != Place::device || from != Place::device;
  if (async) {
    wait = to == Place::pageable || (to != Place::device && from != Place::device) ||
           (from == Place::pageable && copy.shape.bytes() >= staging_limit);
  } else {
    forbid_capture_on(stream);
    wait = wait || syncs_memops(copy.to.address) || syncs_memops(copy.from.address);
  }
  if (from == Place::pageable && !wait && !captured) work.run = staged(copy);
  enqueue_and_maybe_wait(stream, std::move(work), wait);
}

void copy_now(const Copy& copy) { start_copy(copy, stream_from(nullptr), false); }

void copy_on(CUstream stream, const Copy& copy) { start_copy(copy, stream_from(stream), true); }

Side host(const void* pointer) { return {CU_MEMORYTYPE_HOST, address_of(pointer)}; }
Side device(CUdeviceptr address) { return {CU_MEMORYTYPE_DEVICE, address}; }
Side unified(CUdeviceptr address) { return {CU_MEMORYTYPE_UNIFIED, address}; }

template <class Params>
Copy plane_of(const Params& params) {
  const auto side = [](CUmemorytype type, const void* pointer, CUdeviceptr address, std::size_t x,
                       std::size_t y, std::size_t pitch) {
    const CUdeviceptr base = type == CU_MEMORYTYPE_HOST ? address_of(pointer) : address;
    return Side{type, base + y * pitch + x, pitch};
  };
  return {side(params.dstMemoryType, params.dstHost, params.dstDevice, params.dstXInBytes,
               params.dstY, params.dstPitch),
          side(params.srcMemoryType, params.srcHost, params.srcDevice, params.srcXInBytes,
               params.srcY, params.srcPitch),
          {params.WidthInBytes, params.Height}};
}

template <class Params>
Copy volume_of(const Params& params) {
  require(params.Depth <= 1 ||
          (params.srcHeight >= params.Height && params.dstHeight >= params.Height));
  Copy copy = plane_of(params);
  copy.shape.depth = params.Depth;
  copy.to.slice = params.dstPitch * params.dstHeight;
  copy.from.slice = params.srcPitch * params.srcHeight;
  copy.to.address += params.dstZ * copy.to.slice;
  copy.from.address += params.srcZ * copy.from.slice;
  return copy;
}

void fill(const CUDA_MEMSET_NODE_PARAMS& params) {
  const std::size_t bytes = params.width * params.elementSize;
  for (std::size_t y = 0; y < params.height; ++y) {
    char* row = pointer_to(params.dst + y * params.pitch);
    std::memcpy(row, &params.value, params.elementSize);
    for (std::size_t filled = params.elementSize; filled < bytes; filled *= 2) {
      std::memcpy(row + filled, row, std::min(filled, bytes - filled));
    }
  }
}

Work work_for(const CUDA_MEMSET_NODE_PARAMS& params, bool for_graph) {
  const unsigned element = params.elementSize;
  require((element == 1 || element == 2 || element == 4) && params.dst % element == 0);
  require(params.width > 0 && params.width < absurd_size && params.height > 0);
  const Side side{CU_MEMORYTYPE_UNIFIED, params.dst, params.pitch};
  const Shape shape{params.width * element, params.height};
  require(locate(side, shape, for_graph) != Place::pageable);
  Work work{.type = CU_GRAPH_NODE_TYPE_MEMSET, .run = [params] { fill(params); }};
  add_rows(work, side, shape, true, Engine::kernel);
  return work;
}

// Even the synchronous memsets wait only for host memory.
void start_memset(CUdeviceptr address, unsigned value, unsigned element, std::size_t count,
                  CUstream handle, bool async) {
  Stream& stream = stream_from(handle);
  if (count == 0) return;
  Work work = work_for({address, 0, value, element, count, 1}, stream.capture != nullptr);
  if (!async) forbid_capture_on(stream);
  enqueue_and_maybe_wait(
      stream, std::move(work),
      !async && (region_containing(address)->on_host || syncs_memops(address, false)));
}

// Programs write these words with plain stores, which is no race against a real device.
[[gnu::no_sanitize_thread]] std::uint32_t read_word(CUdeviceptr address) {
  auto* const word = reinterpret_cast<std::uint32_t*>(pointer_to(address));
#ifdef __SANITIZE_THREAD__
  // Clang checks an atomic load even here.
  const std::uint32_t value = *static_cast<volatile std::uint32_t*>(word);
  __tsan_acquire(word);
  return value;
#else
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
#endif
}

bool satisfies(std::uint32_t word, std::uint32_t value, unsigned condition) {
  switch (condition) {
    case CU_STREAM_WAIT_VALUE_GEQ: return static_cast<std::int32_t>(word - value) >= 0;
    case CU_STREAM_WAIT_VALUE_EQ: return word == value;
    case CU_STREAM_WAIT_VALUE_AND: return (word & value) != 0;
    default: return ~(word | value) != 0;
  }
}

Work word_work(const Stream& stream, CUdeviceptr address, bool write) {
  constexpr std::size_t bytes = sizeof(std::uint32_t);
  require(address % bytes == 0);
  require(locate(unified(address), {bytes}, stream.capture != nullptr) != Place::pageable);
  return {.type = CU_GRAPH_NODE_TYPE_BATCH_MEM_OP,
          .accesses = {{address, bytes, write, Engine::word}}};
}

}  // namespace

Work copy_work(const CUDA_MEMCPY3D& params) {
  const Copy copy = volume_of(params);
  require(copy.shape.bytes() > 0);
  return work_for(copy, locate(copy.to, copy.shape, true), locate(copy.from, copy.shape, true));
}

Work memset_work(const CUDA_MEMSET_NODE_PARAMS& params) { return work_for(params, true); }

void copy_any(CUdeviceptr to, CUdeviceptr from, std::size_t bytes) {
  copy_now({unified(to), unified(from), {bytes}});
}

void copy_h_to_d(CUdeviceptr to, const void* from, std::size_t bytes) {
  copy_now({device(to), host(from), {bytes}});
}

void copy_d_to_h(void* to, CUdeviceptr from, std::size_t bytes) {
  copy_now({host(to), device(from), {bytes}});
}

void copy_d_to_d(CUdeviceptr to, CUdeviceptr from, std::size_t bytes) {
  copy_now({device(to), device(from), {bytes}});
}

void copy_2d(const CUDA_MEMCPY2D* params) { copy_now(plane_of(required(params))); }

void copy_3d(const CUDA_MEMCPY3D* params) { copy_now(volume_of(required(params))); }

void copy_any_async(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  copy_on(stream, {unified(to), unified(from), {bytes}});
}

void copy_h_to_d_async(CUdeviceptr to, const void* from, std::size_t bytes, CUstream stream) {
  copy_on(stream, {device(to), host(from), {bytes}});
}

void copy_d_to_h_async(void* to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  copy_on(stream, {host(to), device(from), {bytes}});
}

void copy_d_to_d_async(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  copy_on(stream, {device(to), device(from), {bytes}});
}

void copy_2d_async(const CUDA_MEMCPY2D* params, CUstream stream) {
  copy_on(stream, plane_of(required(params)));
}

void copy_3d_async(const CUDA_MEMCPY3D* params, CUstream stream) {
  copy_on(stream, volume_of(required(params)));
}

void copy_peer(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, std::size_t bytes) {
  copy_d_to_d(to, from, bytes);
}

void copy_peer_async(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, std::size_t bytes,
                     CUstream stream) {
  copy_d_to_d_async(to, from, bytes, stream);
}

void copy_3d_peer(const CUDA_MEMCPY3D_PEER* params) { copy_now(volume_of(required(params))); }

void copy_3d_peer_async(const CUDA_MEMCPY3D_PEER* params, CUstream stream) {
  copy_on(stream, volume_of(required(params)));
}

void copy_d_to_a(CUarray, std::size_t, CUdeviceptr, std::size_t) { refuse_array(); }
void copy_a_to_d(CUdeviceptr, CUarray, std::size_t, std::size_t) { refuse_array(); }
void copy_h_to_a(CUarray, std::size_t, const void*, std::size_t) { refuse_array(); }
void copy_a_to_h(void*, CUarray, std::size_t, std::size_t) { refuse_array(); }
void copy_a_to_a(CUarray, std::size_t, CUarray, std::size_t, std::size_t) { refuse_array(); }
void copy_h_to_a_async(CUarray, std::size_t, const void*, std::size_t, CUstream) { refuse_array(); }
void copy_a_to_h_async(void*, CUarray, std::size_t, std::size_t, CUstream) { refuse_array(); }

#if CUDA_VERSION >= 12080
// A batch runs as its copies would one by one, which every access order allows.
void copy_batch_async(CUdeviceptr* to, CUdeviceptr* from, std::size_t* sizes, std::size_t count,
                      CUmemcpyAttributes*, std::size_t*, std::size_t, CUstream stream) {
  require(to && from && sizes && !stream_from(stream).is_legacy());
  for (std::size_t i = 0; i < count; ++i) copy_any_async(to[i], from[i], sizes[i], stream);
}

void copy_batch_async_v1(CUdeviceptr* to, CUdeviceptr* from, std::size_t* sizes, std::size_t count,
                         CUmemcpyAttributes* attributes, std::size_t* starts, std::size_t runs,
                         std::size_t*, CUstream stream) {
  copy_batch_async(to, from, sizes, count, attributes, starts, runs, stream);
}

void copy_3d_batch_async(std::size_t count, CUDA_MEMCPY3D_BATCH_OP* copies,
                         unsigned long long flags, CUstream stream) {
  require(copies && flags == 0 && !stream_from(stream).is_legacy());
  for (std::size_t i = 0; i < count; ++i) {
    const Shape shape{copies[i].extent.width, copies[i].extent.height, copies[i].extent.depth};
    const auto side = [&](const CUmemcpy3DOperand& operand) {
      if (operand.type != CU_MEMCPY_OPERAND_TYPE_POINTER) refuse_array();
      const auto& layout = operand.op.ptr;
      const std::size_t pitch = layout.rowLength ? layout.rowLength : shape.width;
      const std::size_t rows = layout.layerHeight ? layout.layerHeight : shape.height;
      return Side{CU_MEMORYTYPE_UNIFIED, layout.ptr, pitch, pitch * rows};
    };
    copy_on(stream, {side(copies[i].dst), side(copies[i].src), shape});
  }
}

void copy_3d_batch_async_v1(std::size_t count, CUDA_MEMCPY3D_BATCH_OP* copies, std::size_t*,
                            unsigned long long flags, CUstream stream) {
  copy_3d_batch_async(count, copies, flags, stream);
}
#endif

#if CUDA_VERSION >= 13000
void copy_with_attributes(CUdeviceptr to, CUdeviceptr from, std::size_t bytes,
                          CUmemcpyAttributes* attributes, CUstream stream) {
  copy_batch_async(&to, &from, &bytes, 1, attributes, nullptr, 1, stream);
}

void copy_3d_with_attributes(CUDA_MEMCPY3D_BATCH_OP* copy, unsigned long long flags,
                             CUstream stream) {
  copy_3d_batch_async(1, copy, flags, stream);
}
#endif

void memset_8(CUdeviceptr address, unsigned char value, std::size_t count) {
  start_memset(address, value, 1, count, nullptr, false);
}

void memset_32(CUdeviceptr address, unsigned value, std::size_t count) {
  start_memset(address, value, 4, count, nullptr, false);
}

void memset_16(CUdeviceptr address, unsigned short value, std::size_t count) {
  start_memset(address, value, 2, count, nullptr, false);
}

template <class Element>
void memset_rows(CUdeviceptr address, std::size_t pitch, Element value, std::size_t width,
                 std::size_t height, CUstream stream = nullptr, bool is_async = false) {
  for (std::size_t row = 0; row < height; ++row) {
    start_memset(address + row * pitch, value, sizeof value, width, stream, is_async);
  }
}

void memset_2d_8(CUdeviceptr address, std::size_t pitch, unsigned char value, std::size_t width,
                 std::size_t height) {
  memset_rows(address, pitch, value, width, height);
}

void memset_2d_16(CUdeviceptr address, std::size_t pitch, unsigned short value, std::size_t width,
                  std::size_t height) {
  memset_rows(address, pitch, value, width, height);
}

void memset_2d_32(CUdeviceptr address, std::size_t pitch, unsigned value, std::size_t width,
                  std::size_t height) {
  memset_rows(address, pitch, value, width, height);
}

void memset_8_async(CUdeviceptr address, unsigned char value, std::size_t count, CUstream stream) {
  start_memset(address, value, 1, count, stream, true);
}

void memset_2d_8_async(CUdeviceptr address, std::size_t pitch, unsigned char value,
                       std::size_t width, std::size_t height, CUstream stream) {
  memset_rows(address, pitch, value, width, height, stream, true);
}

void memset_2d_16_async(CUdeviceptr address, std::size_t pitch, unsigned short value,
                        std::size_t width, std::size_t height, CUstream stream) {
  memset_rows(address, pitch, value, width, height, stream, true);
}

void memset_2d_32_async(CUdeviceptr address, std::size_t pitch, unsigned value, std::size_t width,
                        std::size_t height, CUstream stream) {
  memset_rows(address, pitch, value, width, height, stream, true);
}

void memset_16_async(CUdeviceptr address, unsigned short value, std::size_t count,
                     CUstream stream) {
  start_memset(address, value, 2, count, stream, true);
}

void memset_32_async(CUdeviceptr address, unsigned value, std::size_t count, CUstream stream) {
  start_memset(address, value, 4, count, stream, true);
}

void wait_value_32(CUstream handle, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  Stream& stream = stream_from(handle);
  require(flags <= CU_STREAM_WAIT_VALUE_NOR);
  Work work = word_work(stream, address, false);
  work.ready = [=] { return satisfies(read_word(address), value, flags); };
  enqueue(stream, std::move(work));
}

void write_value_32(CUstream handle, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  Stream& stream = stream_from(handle);
  require(flags <= CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER);
  Work work = word_work(stream, address, true);
  work.run = [=] {
    __atomic_store_n(reinterpret_cast<cuuint32_t*>(pointer_to(address)), value, __ATOMIC_RELEASE);
  };
  enqueue(stream, std::move(work));
}

}  // namespace sim
