#include "resources/pool.hpp"

#include <limits>
#include <vector>

#include "resources/connection.hpp"
#include "resources/context.hpp"
#include "resources/idle_stream.hpp"
#include "resources/private_layers.hpp"

namespace poolshim::resources {
namespace {

template <class Value>
CUresult set(CUmemoryPool pool, CUmemPool_attribute attribute, Value value) {
  return call<&Driver::mem_pool_set_attribute>(pool, attribute, &value);
}

CUresult open_to_all_devices(CUmemoryPool pool) {
  int devices = 0;
  if (const CUresult result = call<&Driver::device_get_count>(&devices)) return result;
  std::vector<CUmemAccessDesc> access;
  for (int device = 0; device < devices; ++device) {
    access.push_back({{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
  }
  return call<&Driver::mem_pool_set_access>(pool, access.data(), access.size());
}

}  // namespace

template <class Action>
CUresult Pool::at_home(Action action) const {
  CUcontext context = nullptr;
  const CUresult result = memory_ == Memory::device ? context_on(device_, &context)
                                                    : current_or_primary(device_, &context);
  return result != CUDA_SUCCESS ? result : run_in(context, action);
}

template <class Action>
CUresult Pool::on_stream(CUstream stream, Action action) const {
  CUcontext context = nullptr;
  const CUresult result = context_for_stream(stream, device_, &context);
  return result != CUDA_SUCCESS ? result : run_in(context, action);
}

CUresult Pool::open(std::size_t initial_size, std::size_t max_size) {
  if (const CUresult result = at_home([&] { return create(max_size); })) return result;
  const CUresult result = at_home([&] {
    const CUresult configured = configure();
    return configured != CUDA_SUCCESS || initial_size == 0 ? configured : reserve(initial_size);
  });
  if (result != CUDA_SUCCESS) close();
  return result;
}

CUresult Pool::create(std::size_t max_size) {
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = memory_ == Memory::device
                            ? CUmemLocation{CU_MEM_LOCATION_TYPE_DEVICE, device_}
                            : CUmemLocation{CU_MEM_LOCATION_TYPE_HOST, 0};
  NewerPoolProps::set_max_size(properties, max_size);
  return call<&Driver::mem_pool_create>(&handle_, &properties);
}

CUresult Pool::configure() const {
  CUresult result = set(handle_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, cuuint64_t{release_threshold_});
  if (result != CUDA_SUCCESS || memory_ == Memory::device) return result;

  // The CPU writes without regard to streams. With these off, the idle stream gets only memory
  // whose free has completed, and never has to wait for one.
  result = set(handle_, CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES, 0);
  if (result != CUDA_SUCCESS) return result;
  result = set(handle_, CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0);
  return result != CUDA_SUCCESS ? result : open_to_all_devices(handle_);
}

CUresult Pool::reserve(std::size_t bytes) const {
  const IdleStream stream;
  CUdeviceptr address = 0;
  CUresult result = stream.result();
  if (result != CUDA_SUCCESS) return result;
  result = call<&Driver::mem_alloc_from_pool_async>(&address, bytes, handle_, stream.get());
  if (result != CUDA_SUCCESS) return result;
  result = call<&Driver::mem_free_async>(address, stream.get());
  return result != CUDA_SUCCESS ? result : stream.drain();
}

CUresult Pool::close() {
  // This fails at exit and in a forked child, where the layers' locks cannot be trusted.
  CUcontext current = nullptr;
  if (const CUresult result = call<&Driver::ctx_get_current>(&current)) return result;

  // Nothing will look at the pool again, so what the private layers hold must go back now.
  CUresult result = CUDA_SUCCESS;
  if (private_layers::reserved_by(handle_) > 0) result = at_home([&] { return release_idle(0); });
  if (private_layers::reserved_by(handle_) > 0) result = trim_to(0);
  const CUresult destroyed = call<&Driver::mem_pool_destroy>(handle_);
  return result != CUDA_SUCCESS ? result : destroyed;
}

CUresult Pool::allocate(CUdeviceptr* address, std::size_t bytes, CUstream stream) const {
  return on_stream(stream, [&] {
    // On the program's stream, the driver would reuse a block that earlier work has yet to read.
    if (memory_ == Memory::host) return allocate_on_idle_stream(address, bytes);
    return call<&Driver::mem_alloc_from_pool_async>(address, bytes, handle_, stream);
  });
}

CUresult Pool::free(CUdeviceptr address, CUstream stream) const {
  return on_stream(stream, [&] { return call<&Driver::mem_free_async>(address, stream); });
}

CUresult Pool::allocate_sync(CUdeviceptr* address, std::size_t bytes) const {
  return at_home([&] { return allocate_on_idle_stream(address, bytes); });
}

CUresult Pool::allocate_on_idle_stream(CUdeviceptr* address, std::size_t bytes) const {
  IdleStream stream;
  CUresult result = stream.result();
  if (result != CUDA_SUCCESS) return result;
  result = call<&Driver::mem_alloc_from_pool_async>(address, bytes, handle_, stream.get());
  if (result == CUDA_SUCCESS) result = stream.drain();
  if (result != CUDA_SUCCESS) stream.discard();
  return result;
}

CUresult Pool::free_sync(CUdeviceptr address) const {
  return at_home([&] {
    const IdleStream stream;
    CUresult result = stream.result();
    if (result == CUDA_SUCCESS) result = call<&Driver::mem_free_async>(address, stream.get());
    if (result != CUDA_SUCCESS) return result;
    if (release_threshold_ == std::numeric_limits<std::size_t>::max()) return stream.drain();
    result = call<&Driver::stream_synchronize>(stream.get());
    return result != CUDA_SUCCESS ? result : release_idle(release_threshold_);
  });
}

CUresult Pool::trim_to(std::size_t bytes) const {
  return at_home([&] {
    const CUresult result = call<&Driver::ctx_synchronize>();
    return result != CUDA_SUCCESS ? result : release_idle(bytes);
  });
}

CUresult Pool::release_idle(std::size_t keep) const {
  private_layers::release_slabs(handle_, keep);
  return call<&Driver::mem_pool_trim_to>(handle_, keep);
}

CUresult Pool::read(CUmemPool_attribute statistic, std::size_t* bytes) const {
  cuuint64_t value = 0;
  const CUresult result = call<&Driver::mem_pool_get_attribute>(handle_, statistic, &value);
  *bytes = value;
  return result;
}

}  // namespace poolshim::resources
