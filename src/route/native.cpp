// POOLSHIM_ASYNC=native: every call goes to the driver, and the first ones log that it does.
#include "pool/context.hpp"
#include "route/device.hpp"
#include "route/hooks.hpp"

namespace poolshim::route {
namespace {

void announce_current_device() {
  static constinit thread_local CUdevice announced = -1;
  CUdevice current = 0;
  Device* device = nullptr;
  if (below.ctx_get_device(&current) == CUDA_SUCCESS && current != announced &&
      find_device(current, &device) == CUDA_SUCCESS) {
    announced = current;
  }
}

template <auto Slot, class... Arguments>
CUresult announced(Arguments... arguments) {
  announce_current_device();
  return (below.*Slot)(arguments...);
}

template <auto... Slots>
void announce_in(Driver& table) {
  (wrap(table.*Slots, announced<Slots>), ...);
}

}  // namespace

void hook_native(Driver& table) {
  announce_in<&Driver::mem_alloc_async, &Driver::mem_alloc_from_pool_async,
              &Driver::device_get_default_mem_pool, &Driver::device_get_mem_pool,
              &Driver::mem_pool_create>(table);
}

}  // namespace poolshim::route
