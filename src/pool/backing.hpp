// Where a pool's memory comes from.
#pragma once

#include <memory>
#include <span>

#include "pool/block.hpp"
#include "track/context.hpp"

namespace poolshim {

// Pools grow and shrink in steps of this size, as the driver's do.
inline constexpr std::size_t chunk_size = std::size_t{32} << 20;

// A slab above this size is sized to its request, and is not broken into for a small one.
inline constexpr std::size_t huge_slab = 8 * chunk_size;
inline constexpr std::size_t device_page = std::size_t{2} << 20;

// The driver packs smaller allocations into shared pages, and takes back only whole ones.
constexpr bool has_own_pages(std::size_t bytes) { return bytes > device_page / 2; }

struct Range {
  Address address = 0;
  std::size_t size = 0;
};

// The pool's lock guards every call but `release`.
class Backing {
 public:
  Backing() = default;
  Backing(const Backing&) = delete;
  Backing& operator=(const Backing&) = delete;
  virtual ~Backing() = default;

  // The context that a slab backing's memory lives and dies in. Null for a sparse backing.
  [[nodiscard]] virtual Context* context() const = 0;

  // A sparse backing gives addresses, into which chunks are then mapped. The other kind gives
  // slabs, which come and go whole, and whose release waits for the device.
  [[nodiscard]] bool is_sparse() const { return context() == nullptr; }

  // A new range of `size` bytes, or more if it is only addresses.
  virtual CUresult acquire(std::size_t size, Range* range) = 0;
  virtual void release(Range range) = 0;

  // Whole chunks. `map` does all or nothing; `unmap` is false if the chunk is still there.
  virtual CUresult map(Range /*range*/) { return CUDA_ERROR_NOT_SUPPORTED; }
  virtual bool unmap(Address /*chunk*/) { return false; }
  // At most this much more can be mapped.
  [[nodiscard]] virtual std::size_t room() const { return 0; }
  // Applies to present and future chunks. Slabs are shared by their context's peer access instead.
  virtual CUresult set_access(std::span<const CUmemAccessDesc> /*access*/) { return CUDA_SUCCESS; }
};

// cuMemAlloc on the current device, for a call that must not wait. Before it fails, the driver may
// wait for the device, so it is not asked for more than is free.
CUresult allocate_if_it_fits(int device, Address* address, std::size_t bytes);
// The result of a cuMemAlloc that is left out for that reason. It logs the emulated limit, if any.
CUresult lack_of_room();

// `span` is the most that the pool can ever hold.
std::unique_ptr<Backing> make_vmm_backing(int device, std::size_t span);
std::unique_ptr<Backing> make_slab_backing(std::shared_ptr<Context> context);
// Slabs of classic pinned memory. `numa_node` is a preference.
std::unique_ptr<Backing> make_pinned_backing(std::shared_ptr<Context> context, int numa_node);

}  // namespace poolshim
