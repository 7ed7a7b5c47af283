// Plain cuMemAlloc allocations, for devices without virtual memory management.
#include "pool/backing.hpp"

namespace poolshim {
namespace {

class SlabBacking final : public Backing {
 public:
  explicit SlabBacking(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  [[nodiscard]] Context* context() const override { return context_.get(); }

  CUresult acquire(std::size_t size, std::size_t room, Range* range) override {
    constexpr std::size_t device_page = std::size_t{2} << 20;
    const ContextUse use(*context_);
    if (!use && context_->dead) return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
    std::size_t refused = room + 1;
    for (const std::size_t unit : {chunk_size, device_page}) {
      range->size = round_up(size, unit);
      if (result != CUDA_ERROR_OUT_OF_MEMORY || range->size >= refused) continue;
      result = call_in(*context_, [&] { return below.mem_alloc(&range->address, range->size); });
      if (result == CUDA_SUCCESS) break;
      refused = range->size;
    }
    return result;
  }

  void release(Range range) override {
    const std::shared_lock alive(context_->life);
    if (!context_->dead) call_in(*context_, [&] { return below.mem_free(range.address); });
  }

 private:
  std::shared_ptr<Context> context_;
};

}  // namespace

std::unique_ptr<Backing> make_slab_backing(std::shared_ptr<Context> context) {
  return std::make_unique<SlabBacking>(std::move(context));
}

}  // namespace poolshim
