// RMM's pool and arena as peers.
#include <algorithm>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "runtime.hpp"
#include "workloads.hpp"

namespace bench {
namespace {

// Where the device allows, enough for every workload, so that a resource never has to grow.
std::size_t initial_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total));
  return std::min(8 * gib, free / 4 * 3 / mib * mib);
}

// Calls the resource by its own type, which spares it the cost of a type-erased reference.
template <class Resource>
class Rmm {
 public:
  void* allocate(std::size_t bytes, cudaStream_t stream) {
    return resource_.allocate(cuda::stream_ref(stream), bytes, rmm::CUDA_ALLOCATION_ALIGNMENT);
  }

  void free(void* block, std::size_t bytes, cudaStream_t stream) {
    resource_.deallocate(cuda::stream_ref(stream), block, bytes, rmm::CUDA_ALLOCATION_ALIGNMENT);
  }

 private:
  static Resource& shared() {
    static auto* const resource = new Resource(rmm::mr::cuda_memory_resource(), initial_bytes());
    return *resource;
  }

  Resource& resource_ = shared();
};

[[maybe_unused]] const bool added = [] {
  add_workloads<Rmm<rmm::mr::pool_memory_resource>>("rmm_pool_");
  add_workloads<Rmm<rmm::mr::arena_memory_resource>>("rmm_arena_");
  return true;
}();

}  // namespace
}  // namespace bench
