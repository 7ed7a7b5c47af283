// Copies go to the driver, unless they can be staged. Those that it refuses may be repaired.
#include <fmt/format.h>

#include <array>
#include <atomic>
#include <new>

#include "copy/repair.hpp"
#include "copy/stager.hpp"
#include "log/call_name.hpp"
#include "log/log.hpp"
#include "pool/immortal.hpp"
#include "route/contexts.hpp"
#include "route/device.hpp"
#include "route/hooks.hpp"
#include "route/streams.hpp"

namespace poolshim::route {
namespace copies {
namespace {

struct Staging {
  std::atomic<bool> chosen{false};
  std::atomic<std::uint64_t> large_copies{0};
  std::atomic<std::uint64_t> staged_copies{0};
  std::atomic<std::uint64_t> ring_bytes{0};
};

constexpr int max_staging_devices = 64;
constinit std::array<Staging, max_staging_devices> staging;
constinit std::atomic<bool> decided{false};
constinit copy::Queries queries;

std::vector<log::Usage> summarise() {
  std::vector<log::Usage> usage;
  for (int device = 0; device < max_staging_devices; ++device) {
    const Staging& counts = staging[device];
    if (counts.large_copies == 0) continue;
    usage.push_back({device, log::Feature::copy, counts.large_copies, counts.staged_copies,
                     counts.ring_bytes, counts.ring_bytes});
  }
  return usage;
}

// Empty if there is none.
std::string obstacle_to_staging(int device) {
  const auto has = [&](CUdevice_attribute attribute) {
    int value = 0;
    return below.device_get_attribute(&value, attribute, device) == CUDA_SUCCESS && value != 0;
  };
  if (device >= max_staging_devices) return "there are too many devices to stage for all";
  if (has(CU_DEVICE_ATTRIBUTE_INTEGRATED) ||
      has(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES)) {
    return "the device shares the host's memory, so staging would only add a copy";
  }
  const std::size_t cpus = usable_cpus();
  if (copy::Stager::threads_for(cpus) != 0) return {};
  return fmt::format("staging needs {} CPUs, and the affinity and quota allow {}",
                     copy::min_threads + 1, cpus);
}

void decide_for(int device) {
  const auto choose = [&](std::string_view choice, std::string_view reason) {
    announce(device, log::Feature::copy, choice, reason);
  };
  if (options().copy == CopyChoice::native) return choose("native", "repair is turned off");
  if (options().copy == CopyChoice::repair) {
    return choose("repair", "a copy that is refused only for its direction is retried");
  }
  const std::string obstacle = obstacle_to_staging(device);
  if (!obstacle.empty()) return choose("repair", obstacle);
  staging[device].chosen = true;
  choose("staged", fmt::format("pageable copies of {} MiB or more go through a pinned ring",
                               copy::staging_threshold >> 20));
}

// For all devices at once, since finding a copy's device would cost every copy a driver call.
[[gnu::noinline]] void decide() {
  int count = 0;
  if (below.device_get_count(&count) != CUDA_SUCCESS || decided.exchange(true)) return;
  if (options().copy == CopyChoice::staged) log::add_summary_source(summarise);
  for (int device = 0; device < count; ++device) decide_for(device);
}

void decide_once() {
  if (!decided.load(std::memory_order_relaxed)) decide();
}

[[gnu::noinline]] bool stage(const copy::Sides& sides, CUstream stream) try {
  std::shared_ptr<Context> context;
  if (options().copy != CopyChoice::staged || find_current_context(&context) != CUDA_SUCCESS ||
      context->device >= max_staging_devices || !staging[context->device].chosen ||
      is_green(context->handle)) {
    return false;
  }
  Staging& counts = staging[context->device];
  ++counts.large_copies;
  const std::size_t ring_bytes = immortal<copy::Stager>().stage(queries, sides, stream, context);
  if (ring_bytes == 0) return false;
  ++counts.staged_copies;
  counts.ring_bytes = ring_bytes;
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

bool wants_repair(CUresult result) {
  return result == CUDA_ERROR_INVALID_VALUE && options().copy != CopyChoice::native;
}

// The three ways to make a 1D copy: each has its call of the default kind, and its stream.

struct Legacy {
  static constexpr auto default_kind = &Driver::memcpy;
  static CUstream stream() { return CU_STREAM_LEGACY; }
};

struct PerThread {
  static constexpr auto default_kind = &Driver::memcpy_ptds;
  static CUstream stream() { return CU_STREAM_PER_THREAD; }
};

struct Async {
  static constexpr auto default_kind = &Driver::memcpy_async;
  static CUstream stream(CUstream given) { return given != nullptr ? given : CU_STREAM_LEGACY; }
};

struct Kind {
  CUmemorytype to;
  CUmemorytype from;
};

template <class Way, class... Stream>
[[gnu::noinline]] CUresult repair_linear(std::string_view call, const copy::Sides& sides,
                                         Stream... stream) {
  return copy::repair(queries, call, sides, [&] {
    const auto retry = below.*Way::default_kind;
    return retry != nullptr ? retry(sides.to.address, sides.from.address, sides.to.reach, stream...)
                            : CUDA_ERROR_INVALID_VALUE;
  });
}

template <auto Slot, auto NamedAs, Kind Named, class Way, class To, class From, class... Stream>
CUresult linear(To to, From from, std::size_t bytes, Stream... stream) {
  const auto sides = [&] {
    return copy::Sides{{Named.to, copy::address_of(to), bytes},
                       {Named.from, copy::address_of(from), bytes}};
  };
  decide_once();
  constexpr bool may_be_pageable =
      Named.to != CU_MEMORYTYPE_DEVICE || Named.from != CU_MEMORYTYPE_DEVICE;
  if (may_be_pageable && bytes >= copy::staging_threshold &&
      stage(sides(), Way::stream(stream...))) {
    return CUDA_SUCCESS;
  }
  const CUresult result = (below.*Slot)(to, from, bytes, stream...);
  if (!wants_repair(result)) return result;
  return repair_linear<Way>(log::call_name<NamedAs>, sides(), stream...);
}

template <auto Slot, auto NamedAs, class Shape, class... Stream>
CUresult pitched(const Shape* shape, Stream... stream) {
  decide_once();
  const CUresult result = (below.*Slot)(shape, stream...);
  if (!wants_repair(result) || shape == nullptr) return result;
  return copy::repair(queries, log::call_name<NamedAs>, copy::sides_of(*shape), [&] {
    const Shape unified = copy::with_default_kind(*shape);
    return (below.*Slot)(&unified, stream...);
  });
}

template <Kind Named, auto Slot, auto Twin, auto AsyncSlot>
void hook_linear(Driver& table) {
  wrap(table.*Slot, linear<Slot, Slot, Named, Legacy>);
  wrap(table.*Twin, linear<Twin, Slot, Named, PerThread>);
  wrap(table.*AsyncSlot, linear<AsyncSlot, AsyncSlot, Named, Async>);
}

template <auto Slot, auto... Twin>
void hook_pitched(Driver& table) {
  wrap(table.*Slot, pitched<Slot, Slot>);
  (wrap(table.*Twin, pitched<Twin, Slot>), ...);
}

void hook(Driver& table) {
  queries = {below.pointer_get_attribute, below.mem_get_address_range};
  if (table.pointer_get_attribute != nullptr) queries.attribute = table.pointer_get_attribute;
  if (table.mem_get_address_range != nullptr) queries.range = table.mem_get_address_range;

  constexpr CUmemorytype host = CU_MEMORYTYPE_HOST;
  constexpr CUmemorytype device = CU_MEMORYTYPE_DEVICE;
  constexpr CUmemorytype any = CU_MEMORYTYPE_UNIFIED;
  hook_linear<Kind{any, any}, &Driver::memcpy, &Driver::memcpy_ptds, &Driver::memcpy_async>(table);
  hook_linear<Kind{device, host}, &Driver::memcpy_h_to_d, &Driver::memcpy_h_to_d_ptds,
              &Driver::memcpy_h_to_d_async>(table);
  hook_linear<Kind{host, device}, &Driver::memcpy_d_to_h, &Driver::memcpy_d_to_h_ptds,
              &Driver::memcpy_d_to_h_async>(table);
  hook_linear<Kind{device, device}, &Driver::memcpy_d_to_d, &Driver::memcpy_d_to_d_ptds,
              &Driver::memcpy_d_to_d_async>(table);
  hook_pitched<&Driver::memcpy_2d, &Driver::memcpy_2d_ptds>(table);
  hook_pitched<&Driver::memcpy_2d_unaligned, &Driver::memcpy_2d_unaligned_ptds>(table);
  hook_pitched<&Driver::memcpy_3d, &Driver::memcpy_3d_ptds>(table);
  hook_pitched<&Driver::memcpy_2d_async>(table);
  hook_pitched<&Driver::memcpy_3d_async>(table);
}

}  // namespace
}  // namespace copies

// Comes after the hooks that change pointer queries. Staging also needs hook_lifetimes.
void hook_copies(Driver& table) { copies::hook(table); }

}  // namespace poolshim::route
