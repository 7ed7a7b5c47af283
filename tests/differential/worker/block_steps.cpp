// Allocates, writes, reads and frees blocks of every kind.
#include <algorithm>
#include <cstring>

#include "driver/cuda_api.hpp"
#include "sim/sim.hpp"
#include "worker/world.hpp"

namespace differential {
namespace {

constexpr std::size_t page = 4 * kib;

void add_pool_block(CUdeviceptr address, std::size_t size, Pool& pool, unsigned stream) {
  if (!capturing(stream)) {
    world.only_allocated.set(stream);
    const Kind kind = pool.on_host ? Kind::host_pool : Kind::pool;
    add_block({.kind = kind, .address = address, .size = size, .pool = &pool, .stream = stream});
    return;
  }
  Block& block = add_block({Kind::graph, address, size, nullptr, world.capture->graph, false});
  block.captured_on = stream;
  did({Action::allocate, &block}, stream);
}

void add_async(std::size_t size) {
  const unsigned stream = step_stream();
  CUdeviceptr address = 0;
  MUST(cuMemAllocAsync, into(address, 'b'), size, on(stream));
  add_pool_block(address, size, *world.current_pool, stream);
}

void add_pageable(std::size_t size) {
  void* const bytes = std::aligned_alloc(page, (size + page - 1) / page * page);
  world.pageable.emplace_back(bytes, std::free);
  add_block({Kind::pageable, reinterpret_cast<CUdeviceptr>(bytes), size});
  journal.note("malloc", fmt::format("&b{}, {}", step.slot, size), "");
}

void add_pinned(std::size_t size) {
  // The CPU reads write-combined memory very slowly.
  const unsigned flags = choose(size <= page ? 8 : 4);
  void* bytes = nullptr;
  need(one_in(2) ? TRY(cuMemAllocHost_v2, into(bytes, 'b'), size)
                 : TRY(cuMemHostAlloc, into(bytes, 'b'), size, flags));
  add_block({Kind::pinned, reinterpret_cast<CUdeviceptr>(bytes), size});
}

enum class Free { async, device, host, unregister };

void free_with(Free way, Block& block, unsigned stream, std::size_t offset = 0) {
  Named<CUdeviceptr> address = at(block, offset);
  if (offset) address.kind = "inside of " + address.kind;
  const Named<void*> pointer{block.bytes() + offset, address.text, address.kind};
  switch (way) {
    case Free::async: {
      const bool is_freed = TRY(cuMemFreeAsync, address, on(stream));
      if (!is_freed && capturing(stream)) world.capture->graph->refused_a_free = true;
      need(is_freed);
      break;
    }
    case Free::device: MUST(cuMemFree_v2, address); break;
    case Free::host: MUST(cuMemFreeHost, pointer); break;
    case Free::unregister: MUST(cuMemHostUnregister, pointer); break;
  }
  if (block.pool && way != Free::async) block.pool->saw_cu_mem_free = true;
  if (block.kind == Kind::registered) {
    block.kind = Kind::pageable;
  } else if (way == Free::async) {
    did({Action::release, &block}, stream);
    if (!capturing(stream)) block.stream = stream;
    block.freed_async = block.kind == Kind::device;
  } else {
    block.live = false;
  }
}

}  // namespace

void write_block(Block& block, unsigned stream) {
  const unsigned char value = choose(256);
  if (!block.on_host()) {
    use(block, stream);
    MUST(cuMemsetD8Async, at(block), value, block.size, on(stream));
    return did({Action::fill, &block}, stream);
  }
  settle(block);
  journal.note("cpu_write", at(block).text, at(block).kind);
  const std::size_t piece = primary.pattern.size() - 2 * value;
  for (std::size_t done = 0; done < block.size; done += piece) {
    std::memcpy(block.bytes() + done, &primary.pattern[value], std::min(piece, block.size - done));
  }
  block.written = block.size;
}

void release_block(Block& block, unsigned stream) {
  switch (block.kind) {
    case Kind::pool:
    case Kind::host_pool:
    case Kind::graph: use(block, stream); return free_with(Free::async, block, stream);
    // These three wait for the device by themselves.
    case Kind::device:
    case Kind::managed: return free_with(Free::device, block, stream);
    case Kind::pinned: return free_with(Free::host, block, stream);
    case Kind::registered: settle(block); return free_with(Free::unregister, block, stream);
    case Kind::pageable: return;
    case Kind::vmm:
      settle(block);
      MUST(cuMemUnmap, at(block), block.size);
      block.live = false;
      CALL(cuMemAddressFree, at(block), block.size);
  }
}

namespace steps {

void alloc_async() { add_async(choose_size()); }
void alloc_pageable() { add_pageable(choose_size()); }
void alloc_pinned() { add_pinned(choose_size()); }
void pin_large() { add_pinned(one_in(8) ? largest_block : 4 * mib); }

void alloc_large() {
  need(!world.current_pool->limited);
  if (one_in(2)) return add_pageable(largest_block);
  add_async(largest_block);
}

void alloc_from_pool() {
  Pool& pool = world.pools.find(step.slot);
  const unsigned stream = step_stream();
  const bool too_large = pool.limited && !world.capture && one_in(6);
  const std::size_t size = too_large ? 200 * mib : choose_size();
  const Named<std::size_t> bytes{size, std::to_string(size), too_large ? "past the limit" : ""};
  CUdeviceptr address = 0;
  MUST(cuMemAllocFromPoolAsync, into(address, 'b'), bytes, named(pool), on(stream));
  if (!too_large) return add_pool_block(address, size, pool, stream);
  CALL(cuMemFreeAsync, unnamed(address), on(stream));
}

void alloc_device() {
  CUdeviceptr address = 0;
  std::size_t size = choose_size();
  if (one_in(6)) {
    MUST(cuMemAllocPitch_v2, into(address, 'b'), &size, one_of({100, 512, 5000}), 4, 4);
    journal.answer("pitch", size);
    size *= 4;
  } else {
    MUST(cuMemAlloc_v2, into(address, 'b'), size);
  }
  journal.answer("aligned", address % 256 == 0);
  add_block({Kind::device, address, size});
}

void alloc_managed() {
  CUdeviceptr address = 0;
  const std::size_t size = std::min(choose_size(), 64 * kib);
  MUST(cuMemAllocManaged, into(address, 'b'), size, CU_MEM_ATTACH_GLOBAL);
  add_block({Kind::managed, address, size});
}

void move_managed() {
  need(!world.capture);
  Block& block =
      world.blocks.find(step.slot, [](Block& b) { return b.live && b.kind == Kind::managed; });
  const unsigned stream = step_stream();
  use(block, stream);
  MUST(cuMemAdvise, at(block), block.size, CU_MEM_ADVISE_SET_ACCESSED_BY, 0);
  MUST(cuMemPrefetchAsync, at(block), block.size, 0, on(stream));
#if CUDA_VERSION >= 13000
  CUmemLocation gpu{CU_MEM_LOCATION_TYPE_DEVICE, 0};
  std::size_t first = 0;
  CALL(cuMemPrefetchBatchAsync, &block.address, &block.size, 1, &gpu, &first, 1, 0, on(stream));
  block.written = 0;
  CALL(cuMemDiscardBatchAsync, &block.address, &block.size, 1, 0, on(stream));
  CALL(cuMemDiscardAndPrefetchBatchAsync, &block.address, &block.size, 1, &gpu, &first, 1, 0,
       on(stream));
#endif
}

void register_host() {
  Block& block = world.blocks.find(step.slot, [](Block& b) { return b.live && b.on_host(); });
  settle(block);
  forget_freed_blocks();
  MUST(cuMemHostRegister_v2, host_at(block), block.size, choose(4));
  if (block.kind == Kind::pageable) {
    block.kind = Kind::registered;
  } else {
    CALL(cuMemHostUnregister, host_at(block));
  }
}

void vmm_map() {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  std::size_t size = 0;
  CUdeviceptr address = 0;
  CUmemGenericAllocationHandle memory = 0;
  MUST(cuMemGetAllocationGranularity, &size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  journal.answer("bytes", size);
  forget_freed_blocks();
  size *= one_of({1, 1, 3});
  if (one_in(4)) properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  if (one_in(8)) CALL(cuMemCreate, &memory, size + page, &properties, 0);
  const bool creates_first = one_in(2);
  const std::size_t alignment = one_of<std::size_t>({0, 2 * mib, 16 * mib});
  if (creates_first) MUST(cuMemCreate, &memory, size, &properties, 0);
  MUST(cuMemAddressReserve, into(address, 'b'), size, alignment, 0, 0);
  journal.answer("aligned", address % std::max(alignment, 2 * mib) == 0);
  if (!creates_first) MUST(cuMemCreate, &memory, size, &properties, 0);
  if (one_in(8)) CALL(cuMemSetAccess, unnamed(address), size, &access, 1);
  MUST(cuMemMap, unnamed(address), size, 0, unnamed(memory), 0);
  if (one_in(8)) CALL(cuMemAddressFree, unnamed(address), size);
  MUST(cuMemSetAccess, unnamed(address), size, &access, 1);
  add_block({Kind::vmm, address, size});
  CALL(cuMemRelease, unnamed(memory));
}

void free_block() {
  const unsigned stream = step_stream();
  Block& block = block_for(stream, step.slot);
  if (block.kind == Kind::device && one_in(4)) {
    use(block, stream);
    return free_with(Free::async, block, stream);
  }
  if ((block.pool || block.home) && block.live && one_in(25)) {
    settle(block);  // cuMemFree does not wait for such a block.
    return free_with(Free::device, block, stream);
  }
  release_block(block, stream);
}

// The wrong call, an interior pointer or a second free. Should it succeed, it is still safe.
void free_wrongly() {
  const unsigned stream = step_stream();
  Block& block = world.blocks.find(step.slot, [](Block& b) { return b.kind != Kind::vmm; });
  need(!capturing(stream) || !block.home);
  need(!block.freed_async);  // The driver takes a second free of it, and crashes later.
  if (block.live) settle(block);
  const auto way = static_cast<Free>(choose(4));
  free_with(way, block, stream, one_in(3) ? block.size / 2 : 0);
}

void fill() {
  const unsigned stream = step_stream();
  write_block(block_for(stream, step.slot), stream);
}

// These return before the device has done them, unless the block has SYNC_MEMOPS.
void fill_without_stream() {
  need(!world.capture);
  Block& block = world.blocks.find(step.slot, [](Block& b) { return b.live && !b.on_host(); });
  need(block.size >= 64);
  use(block, journal.twins ? per_thread_stream : legacy_stream);
  const unsigned char value = choose(256);
  switch (choose(6)) {
    case 0: MUST(cuMemsetD8_v2, at(block), value, 64); break;
    case 1: MUST(cuMemsetD16_v2, at(block), value, 32); break;
    case 2: MUST(cuMemsetD32_v2, at(block), value, 16); break;
    case 3: MUST(cuMemsetD2D8_v2, at(block), 32, value, 32, 2); break;
    case 4: MUST(cuMemsetD2D16_v2, at(block), 32, value, 16, 2); break;
    default: MUST(cuMemsetD2D32_v2, at(block), 32, value, 8, 2);
  }
  block.written = std::max<std::size_t>(block.written, 64);
}

void read_block() {
  Block& block = world.blocks.find(step.slot, [](Block& b) { return b.live && b.written > 0; });
  if (block.on_host()) {
    settle(block);
    journal.note("cpu_read", at(block).text, at(block).kind);
    return journal.answer("data", checksum(block.bytes(), block.written));
  }
  need(!capturing(step.stream));
  use(block, step.stream);
  MUST(cuMemcpyDtoHAsync_v2, primary.scratch.data(), at(block), block.written, on(step.stream));
  settle(block);
  journal.answer("data", checksum(primary.scratch.data(), block.written));
}

// Named as the device side, a pointer that the driver does not know is refused and not followed.
void read_freed() {
  Block& block = world.blocks.find(step.slot, [](Block& b) { return !b.live && !b.home; });
  need(!world.capture);
  settle(block);
  note_violations();
  CALL(cuMemcpyDtoH_v2, primary.scratch.data(), at(block), 1);
  if (sim::present()) sim::take_violations();  // This one is meant.
}

}  // namespace steps
}  // namespace differential
