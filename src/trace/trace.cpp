#include "trace/trace.hpp"

#include <cstdint>
#include <tuple>
#include <type_traits>

#include "log/call_name.hpp"
#include "log/log.hpp"

namespace poolshim::trace {
namespace {

constinit Driver next;

template <typename Value>
std::uint64_t as_number(Value value) {
  if constexpr (std::is_pointer_v<Value>) {
    return reinterpret_cast<std::uintptr_t>(value);
  } else {
    return value;
  }
}

// Each of these fills in one field of the event from the argument at `Index`.

template <int Index>
struct Bytes {
  static void describe(log::Call& call, const auto& arguments) {
    call.bytes = std::get<Index>(arguments);
  }
};

template <int Index>
struct Pointer {
  static void describe(log::Call& call, const auto& arguments) {
    call.pointer = as_number(std::get<Index>(arguments));
  }
};

template <int Index>
struct NewPointer {
  static void describe(log::Call& call, const auto& arguments) {
    const auto* out = std::get<Index>(arguments);
    if (call.result == CUDA_SUCCESS && out != nullptr) call.pointer = as_number(*out);
  }
};

template <int Index>
struct Stream {
  static void describe(log::Call& call, const auto& arguments) {
    call.stream = as_number(std::get<Index>(arguments));
  }
};

template <int Index>
struct Device {
  static void describe(log::Call& call, const auto& arguments) {
    call.device = std::get<Index>(arguments);
  }
};

// Rows are as long as the pitch that the driver chose, or as asked for if it refused.
struct PitchedBytes {
  static void describe(log::Call& call, const auto& arguments) {
    const auto& [pointer, pitch, width, height, element_size] = arguments;
    call.bytes = (call.result == CUDA_SUCCESS && pitch != nullptr ? *pitch : width) * height;
  }
};

void log_on_current_device(log::Call& call) {
  CUdevice device = 0;
  if (!call.device && next.ctx_get_device != nullptr &&
      next.ctx_get_device(&device) == CUDA_SUCCESS) {
    call.device = device;
  }
  log::call(call);
}

template <auto Slot, typename... Fields>
void wrap(Driver& table) {
  if (table.*Slot == nullptr) return;
  table.*Slot = [](auto... arguments) {
    const CUresult result = (next.*Slot)(arguments...);
    log::Call call{.name = log::call_name<Slot>, .result = static_cast<int>(result)};
    [[maybe_unused]] const std::tuple<decltype(arguments)...> all(arguments...);
    (Fields::describe(call, all), ...);
    log_on_current_device(call);
    return result;
  };
}

void wrap_allocation(Driver& table) {
  wrap<&Driver::mem_alloc_async, NewPointer<0>, Bytes<1>, Stream<2>>(table);
  wrap<&Driver::mem_alloc_from_pool_async, NewPointer<0>, Bytes<1>, Stream<3>>(table);
  wrap<&Driver::mem_free_async, Pointer<0>, Stream<1>>(table);
  wrap<&Driver::mem_alloc, NewPointer<0>, Bytes<1>>(table);
  wrap<&Driver::mem_alloc_pitch, NewPointer<0>, PitchedBytes>(table);
  wrap<&Driver::mem_alloc_managed, NewPointer<0>, Bytes<1>>(table);
  wrap<&Driver::mem_free, Pointer<0>>(table);
  wrap<&Driver::mem_alloc_host, NewPointer<0>, Bytes<1>>(table);
  wrap<&Driver::mem_host_alloc, NewPointer<0>, Bytes<1>>(table);
  wrap<&Driver::mem_free_host, Pointer<0>>(table);
  wrap<&Driver::array_create>(table);
  wrap<&Driver::array_3d_create>(table);
  wrap<&Driver::mipmapped_array_create>(table);
}

void wrap_vmm(Driver& table) {
  wrap<&Driver::mem_address_reserve, NewPointer<0>, Bytes<1>>(table);
  wrap<&Driver::mem_address_free, Pointer<0>, Bytes<1>>(table);
  wrap<&Driver::mem_create, Bytes<1>>(table);
  wrap<&Driver::mem_release>(table);
  wrap<&Driver::mem_map, Pointer<0>, Bytes<1>>(table);
  wrap<&Driver::mem_unmap, Pointer<0>, Bytes<1>>(table);
}

void wrap_pools(Driver& table) {
  wrap<&Driver::device_get_default_mem_pool, Device<1>>(table);
  wrap<&Driver::device_get_mem_pool, Device<1>>(table);
  wrap<&Driver::device_set_mem_pool, Device<0>>(table);
  wrap<&Driver::mem_pool_create>(table);
  wrap<&Driver::mem_pool_destroy>(table);
  wrap<&Driver::mem_pool_get_attribute>(table);
  wrap<&Driver::mem_pool_set_attribute>(table);
  wrap<&Driver::mem_pool_get_access>(table);
  wrap<&Driver::mem_pool_set_access>(table);
  wrap<&Driver::mem_pool_trim_to, Bytes<1>>(table);
  wrap<&Driver::mem_pool_export_to_shareable_handle>(table);
  wrap<&Driver::mem_pool_import_from_shareable_handle>(table);
  wrap<&Driver::mem_pool_export_pointer, Pointer<1>>(table);
  wrap<&Driver::mem_pool_import_pointer, NewPointer<0>>(table);
#if CUDA_VERSION >= 13000
  wrap<&Driver::mem_get_default_mem_pool>(table);
  wrap<&Driver::mem_get_mem_pool>(table);
  wrap<&Driver::mem_set_mem_pool>(table);
#endif
}

void wrap_synchronisation(Driver& table) {
  wrap<&Driver::stream_synchronize, Stream<0>>(table);
  wrap<&Driver::event_synchronize>(table);
  wrap<&Driver::ctx_synchronize>(table);
#if CUDA_VERSION >= 13000
  wrap<&Driver::ctx_synchronize_v2>(table);
#endif
}

}  // namespace

Driver log_calls(const Driver& below) {
  next = below;
  Driver table = below;
  wrap_allocation(table);
  wrap_vmm(table);
  wrap_pools(table);
  wrap_synchronisation(table);
  return table;
}

}  // namespace poolshim::trace
