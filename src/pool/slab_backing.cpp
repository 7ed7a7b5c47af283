// Whole driver allocations: cuMemAlloc's, for devices without virtual memory management, and
// cuMemHostAlloc's, for host pools.
#include "config/options.hpp"
#include "log/log.hpp"
#include "pool/backing.hpp"
#include "system/numa.hpp"

namespace poolshim {
namespace {

class SlabBacking : public Backing {
 public:
  explicit SlabBacking(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  [[nodiscard]] Context* context() const override { return context_.get(); }

  CUresult acquire(std::size_t size, Range* range) override {
    const ContextUse use(*context_);
    if (!use && context_->dead) return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    range->size = size;
    return call_in(*context_, [&] { return allocate(range); });
  }

  void release(Range range) override {
    const std::shared_lock alive(context_->life);
    if (!context_->dead) call_in(*context_, [&] { return free(range.address); });
  }

 private:
  virtual CUresult allocate(Range* range) {
    return allocate_if_it_fits(context_->device, &range->address, range->size);
  }
  virtual CUresult free(Address address) { return below.mem_free(address); }

  std::shared_ptr<Context> context_;
};

class PinnedBacking final : public SlabBacking {
 public:
  PinnedBacking(std::shared_ptr<Context> context, int numa_node)
      : SlabBacking(std::move(context)), numa_node_(numa_node) {}

 private:
  CUresult allocate(Range* range) override {
    const PreferredNode preferred(numa_node_);
    void* pointer = nullptr;
    const CUresult result = below.mem_host_alloc(
        &pointer, range->size, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
    range->address = reinterpret_cast<Address>(pointer);
    return result;
  }
  CUresult free(Address address) override {
    return below.mem_free_host(reinterpret_cast<void*>(address));
  }

  int numa_node_;
};

}  // namespace

CUresult allocate_if_it_fits(int device, Address* address, std::size_t bytes) {
  return bytes <= free_memory(device) ? below.mem_alloc(address, bytes) : lack_of_room();
}

CUresult lack_of_room() {
  if (options().emulation.memory_limit()) log::emulated(log::Obstacle::limit, "cuMemAlloc");
  return CUDA_ERROR_OUT_OF_MEMORY;
}

std::unique_ptr<Backing> make_slab_backing(std::shared_ptr<Context> context) {
  return std::make_unique<SlabBacking>(std::move(context));
}

std::unique_ptr<Backing> make_pinned_backing(std::shared_ptr<Context> context, int numa_node) {
  return std::make_unique<PinnedBacking>(std::move(context), numa_node);
}

}  // namespace poolshim
