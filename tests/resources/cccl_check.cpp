// Compiles only if the resources fit the CCCL that is on the include path. The headers assert the
// concepts; this adds the type-erased wrappers, and that nothing is claimed falsely.
#include <poolshim/memory_resource.hpp>
#include <vector>

#ifdef EXPECTED_CCCL
static_assert(POOLSHIM_HAS_CCCL && CCCL_VERSION / 1000 == EXPECTED_CCCL);
#endif

using namespace poolshim;

#if POOLSHIM_HAS_CCCL
using cuda::mr::device_accessible;
using cuda::mr::host_accessible;

static_assert(!cuda::has_property<cuda_memory_resource, host_accessible>);
static_assert(!cuda::has_property<device_memory_resource, host_accessible>);
static_assert(!detail::is_stream_ordered_resource<cuda_memory_resource, device_accessible>);

#if CCCL_VERSION >= 3001000
using cuda::mr::resource_ref;
using cuda::mr::synchronous_resource_ref;
#else
template <class... Properties>
using synchronous_resource_ref = cuda::mr::resource_ref<Properties...>;
template <class... Properties>
using resource_ref = cuda::mr::async_resource_ref<Properties...>;
#endif

bool erase_types(cuda_memory_resource plain, device_memory_resource device,
                 pinned_memory_resource pinned, cuda::stream_ref stream) {
  device.deallocate(stream, device.allocate(stream, 1), 1);
  return synchronous_resource_ref<device_accessible>(plain) ==
             synchronous_resource_ref<device_accessible>(device) ||
         resource_ref<device_accessible>(device) == resource_ref<device_accessible>(pinned) ||
         resource_ref<host_accessible, device_accessible>(pinned) ==
             resource_ref<host_accessible, device_accessible>(pinned);
}
#endif

#if POOLSHIM_HAS_DEFAULT_QUERIES
static_assert(std::is_same_v<pinned_memory_resource::default_queries,
                             cuda::mr::properties_list<host_accessible, device_accessible>>);
#endif

template class poolshim::host_allocator<double>;

std::size_t fill_a_vector(pinned_memory_pool& pool) {
  return std::vector<int, host_allocator<int>>(8, {pool, nullptr}).size();
}
