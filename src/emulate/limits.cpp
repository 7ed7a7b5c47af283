// Enters every allocation and free in the ledger, and answers the memory queries from it.
//
// An allocation is charged before the driver sees it. A call that has no context, stream or
// out-pointer to go by is passed on, for the driver to give its own error.
#include <algorithm>

#include "driver/contexts.hpp"
#include "driver/sizes.hpp"
#include "emulate/ledger.hpp"
#include "emulate/parts.hpp"
#include "log/call_name.hpp"

namespace poolshim::emulate {
namespace {

using ledger::Kind;
using ledger::Place;

// Where memory goes, and the context that takes it along when it dies.
struct Site {
  Place place;
  CUcontext context = nullptr;
};

template <typename Name>
ledger::Key key_of(Kind kind, Name name) {
  if constexpr (std::is_pointer_v<Name>) {
    return {kind, reinterpret_cast<std::uintptr_t>(name)};
  } else {
    return {kind, name};
  }
}

std::optional<Site> on_current_device() {
  Site site{};
  if (real.ctx_get_device(&site.place) != CUDA_SUCCESS ||
      real.ctx_get_current(&site.context) != CUDA_SUCCESS) {
    return std::nullopt;
  }
  return site;
}

std::optional<Site> on_host() {
  std::optional<Site> site = on_current_device();
  if (site) site->place = ledger::host;
  return site;
}

std::optional<Site> at(const CUmemLocation& location) {
  if (location.type == CU_MEM_LOCATION_TYPE_INVALID) return std::nullopt;
  const std::optional<int> device = device_at(location);
  if (!device) return Site{ledger::host};
  return *device >= 0 ? std::optional(Site{*device}) : std::nullopt;
}

// A captured call only adds a node, whose memory is counted when the graph is launched.
bool runs_now(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return real.stream_is_capturing(stream, &status) == CUDA_SUCCESS &&
         status == CU_STREAM_CAPTURE_STATUS_NONE;
}

// `pool` is null for the current pool of the stream's device.
std::optional<Site> in_pool(CUmemoryPool pool, CUstream stream) {
  if (!runs_now(stream)) return std::nullopt;
  if (const auto location = location_of(pool)) return at(*location);
  CUcontext context = nullptr;
  CUdevice device = 0;
  const bool is_known = context_of_stream(real, stream, &context) == CUDA_SUCCESS &&
                        device_of(real, context, &device) == CUDA_SUCCESS;
  return is_known ? std::optional(Site{device}) : std::nullopt;
}

struct Request {
  std::optional<Site> site;
  std::size_t bytes = 0;
  Kind kind = Kind::address;
};

template <typename Name, typename Call>
CUresult charged(std::string_view call_name, const Request& request, Name* name, Call call) {
  if (name == nullptr || !request.site || request.bytes == 0) return call();
  ledger::Charge charge = ledger::charge(call_name, request.site->place, request.bytes);
  if (charge == nullptr) {
    *name = {};
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  const CUresult result = call();
  if (result == CUDA_SUCCESS) {
    ledger::hold(key_of(request.kind, *name), {std::move(charge), request.site->context});
  }
  return result;
}

CUresult allocate(auto next, const Request& request, auto* name, auto... rest) {
  return charged(log::name_of(next), request, name, [&] { return next(name, rest...); });
}

CUresult give_back(auto next, ledger::Holdings holdings, auto... arguments) {
  const CUresult result = next(arguments...);
  if (result != CUDA_SUCCESS) ledger::put_back(std::move(holdings));
  return result;
}

template <Kind Of>
constexpr auto release =
    [](auto next, auto name) { return give_back(next, ledger::take(key_of(Of, name)), name); };

template <std::optional<Site> (*Where)()>
constexpr auto allocate_sized = [](auto next, auto* name, std::size_t bytes, auto... rest) {
  return allocate(next, Request{Where(), bytes}, name, bytes, rest...);
};

constexpr auto mem_alloc_pitch = [](auto next, CUdeviceptr* address, std::size_t* pitch,
                                    std::size_t width, std::size_t height, unsigned element) {
  return allocate(next, Request{on_current_device(), pitched_bytes(width, height)}, address, pitch,
                  width, height, element);
};

constexpr auto mem_host_register = [](auto next, void* pointer, std::size_t bytes, unsigned flags) {
  void* name = pointer;
  return charged("cuMemHostRegister", {on_host(), bytes}, pointer != nullptr ? &name : nullptr,
                 [&] { return next(pointer, bytes, flags); });
};

constexpr auto array_create = [](auto next, auto* array, const auto* shape, auto... levels) {
  if (shape == nullptr) return next(array, shape, levels...);
  const Request request{on_current_device(), array_bytes(*shape, levels...), Kind::array};
  return allocate(next, request, array, shape, levels...);
};

constexpr auto mem_alloc_async = [](auto next, CUdeviceptr* address, std::size_t bytes,
                                    CUstream stream) {
  return allocate(next, Request{in_pool(nullptr, stream), bytes}, address, bytes, stream);
};

constexpr auto mem_alloc_from_pool_async = [](auto next, CUdeviceptr* address, std::size_t bytes,
                                              CUmemoryPool pool, CUstream stream) {
  return allocate(next, Request{in_pool(pool, stream), bytes}, address, bytes, pool, stream);
};

constexpr auto mem_free_async = [](auto next, CUdeviceptr address, CUstream stream) {
  if (!runs_now(stream)) return next(address, stream);
  return give_back(next, ledger::take({Kind::address, address}), address, stream);
};

constexpr auto mem_create = [](auto next, CUmemGenericAllocationHandle* handle, std::size_t bytes,
                               const CUmemAllocationProp* properties, unsigned long long flags) {
  const auto site = properties != nullptr ? at(properties->location) : std::nullopt;
  return allocate(next, Request{site, bytes, Kind::handle}, handle, bytes, properties, flags);
};

// A mapping shares its handle's charge, so the memory counts until both are gone.
constexpr auto mem_map = [](auto next, CUdeviceptr address, std::size_t bytes, std::size_t offset,
                            CUmemGenericAllocationHandle handle, unsigned long long flags) {
  ledger::Charge charge = ledger::find({Kind::handle, handle});
  const CUresult result = next(address, bytes, offset, handle, flags);
  if (result == CUDA_SUCCESS && charge != nullptr) {
    ledger::hold({Kind::mapping, address}, {.charge = std::move(charge), .extent = bytes});
  }
  return result;
};

constexpr auto mem_unmap = [](auto next, CUdeviceptr address, std::size_t bytes) {
  return give_back(next, ledger::take_range({Kind::mapping, address}, bytes), address, bytes);
};

constexpr auto mem_retain_allocation_handle = [](auto next, CUmemGenericAllocationHandle* handle,
                                                 void* address) {
  ledger::Charge charge = ledger::find(key_of(Kind::mapping, address));
  const CUresult result = next(handle, address);
  if (result == CUDA_SUCCESS && charge != nullptr) {
    ledger::hold({Kind::handle, *handle}, {std::move(charge)});
  }
  return result;
};

constexpr auto destroy_context = [](auto next, CUcontext context) {
  return give_back(next, ledger::take_all_of(context), context);
};

// The context has to be current, and stays so unless this was its last use.
constexpr auto ctx_detach = [](auto next, CUcontext context) {
  const CUresult result = next(context);
  CUcontext current = nullptr;
  real.ctx_get_current(&current);
  if (result == CUDA_SUCCESS && current != context) ledger::take_all_of(context);
  return result;
};

constexpr auto reset_primary_context = [](auto next, CUdevice device) {
  return give_back(next, ledger::take_all_of(primary_if_active(real, device)), device);
};

// Only the last release destroys the context.
constexpr auto release_primary_context = [](auto next, CUdevice device) {
  CUcontext context = primary_if_active(real, device);
  const CUresult result = next(device);
  if (!is_primary_active(real, device)) ledger::take_all_of(context);
  return result;
};

constexpr auto device_total_mem = [](auto next, std::size_t* bytes, CUdevice device) {
  const CUresult result = next(bytes, device);
  if (result == CUDA_SUCCESS && bytes != nullptr) *bytes = std::min(*bytes, ledger::limit(device));
  return result;
};

constexpr auto mem_get_info = [](auto next, std::size_t* free, std::size_t* total) {
  const CUresult result = next(free, total);
  CUdevice device = 0;
  if (result != CUDA_SUCCESS || real.ctx_get_device(&device) != CUDA_SUCCESS) return result;
  if (free != nullptr) *free = std::min(*free, ledger::room(device));
  if (total != nullptr) *total = std::min(*total, ledger::limit(device));
  return result;
};

}  // namespace

void limit_allocations(Driver& table) {
  wrap<&D::mem_alloc, &D::mem_alloc_managed>(table, allocate_sized<on_current_device>);
  wrap<&D::mem_alloc_host, &D::mem_host_alloc>(table, allocate_sized<on_host>);
  wrap<&D::mem_alloc_pitch>(table, mem_alloc_pitch);
  wrap<&D::mem_host_register>(table, mem_host_register);
  wrap<&D::mem_free, &D::mem_free_host, &D::mem_host_unregister>(table, release<Kind::address>);

  wrap<&D::array_create, &D::array_3d_create, &D::mipmapped_array_create>(table, array_create);
  wrap<&D::array_destroy, &D::mipmapped_array_destroy>(table, release<Kind::array>);

  wrap<&D::mem_alloc_async>(table, mem_alloc_async);
  wrap<&D::mem_alloc_from_pool_async>(table, mem_alloc_from_pool_async);
  wrap<&D::mem_free_async>(table, mem_free_async);

  wrap<&D::mem_create>(table, mem_create);
  wrap<&D::mem_map>(table, mem_map);
  wrap<&D::mem_unmap>(table, mem_unmap);
  wrap<&D::mem_retain_allocation_handle>(table, mem_retain_allocation_handle);
  wrap<&D::mem_release>(table, release<Kind::handle>);

  wrap<&D::ctx_destroy, &D::ctx_destroy_v1>(table, destroy_context);
  wrap<&D::device_primary_ctx_reset, &D::device_primary_ctx_reset_v1>(table, reset_primary_context);
  wrap<&D::device_primary_ctx_release, &D::device_primary_ctx_release_v1>(table,
                                                                          release_primary_context);
  wrap<&D::ctx_detach>(table, ctx_detach);

  wrap<&D::device_total_mem>(table, device_total_mem);
  wrap<&D::mem_get_info>(table, mem_get_info);
}

}  // namespace poolshim::emulate
