// The contracts in the public headers, on the simulator and on a GPU alike.
#include <algorithm>
#include <cstdint>
#include <limits>
#include <poolshim/memory_resource.hpp>
#include <thread>
#include <vector>

#include "contract/fixture.hpp"
#include "resources/per_thread.hpp"
#include "sim/sim.hpp"

namespace {

using namespace contract;
using namespace poolshim;

using Bytes = std::vector<unsigned char>;
using PinnedBytes = std::vector<unsigned char, host_allocator<unsigned char>>;

constexpr std::size_t pool_limit = 64 * mib;

CUdeviceptr address_of(const void* block) { return reinterpret_cast<CUdeviceptr>(block); }

// Of the default kind, the only one that the driver's host pools accept on both sides.
void copy(void* to, const void* from, std::size_t bytes, CUstream stream) {
  EXPECT_OK(cuMemcpyAsync(address_of(to), address_of(from), bytes, stream));
}

bool reads_as(const void* block, std::size_t bytes, unsigned char value, CUstream stream) {
  Bytes seen(bytes, static_cast<unsigned char>(~value));
  copy(seen.data(), block, bytes, stream);
  EXPECT_OK(cuStreamSynchronize(stream));
  return seen == Bytes(bytes, value);
}

bool keeps_data(void* block, std::size_t bytes, CUstream stream, unsigned char value = 0xa5) {
  if (sim::present()) {
    EXPECT_OK(sim::touch(stream, address_of(block), bytes));
  }
  const Bytes pattern(bytes, value);
  copy(block, pattern.data(), bytes, stream);
  return reads_as(block, bytes, value, stream);
}

void write_on_cpu(void* block, std::size_t bytes, unsigned char value) {
  if (sim::present()) sim::host_touch(block, bytes);
  std::fill_n(static_cast<unsigned char*>(block), bytes, value);
}

CUcontext current_context() {
  CUcontext context = nullptr;
  EXPECT_OK(cuCtxGetCurrent(&context));
  return context;
}

// Memory that no resource had a hand in, as the other end of a copy.
class DeviceBuffer {
 public:
  explicit DeviceBuffer(std::size_t bytes) { EXPECT_OK(cuMemAlloc(&address_, bytes)); }
  DeviceBuffer(const DeviceBuffer&) = delete;
  DeviceBuffer& operator=(const DeviceBuffer&) = delete;
  ~DeviceBuffer() { EXPECT_OK(cuMemFree(address_)); }

  [[nodiscard]] void* at(std::size_t offset = 0) const {
    return reinterpret_cast<void*>(address_ + offset);
  }

 private:
  CUdeviceptr address_ = 0;
};

struct Plain {
  cuda_memory_resource resource;
};

struct OnDevice {
  explicit OnDevice(const poolshim::pool_properties& properties = {}) : pool(0, properties) {}
  device_memory_pool pool;
  device_memory_resource resource = pool;
};

struct Pinned {
  explicit Pinned(const poolshim::pool_properties& properties = {}) : pool(properties) {}
  pinned_memory_pool pool;
  pinned_memory_resource resource = pool;
};

template <class Kind>
class AnyResource : public DriverTest {};
using AllKinds = testing::Types<Plain, OnDevice, Pinned>;
TYPED_TEST_SUITE(AnyResource, AllKinds, );

TYPED_TEST(AnyResource, BlocksAreDisjointAndUsableAtOnceOnAnyStream) {
  const TypeParam made;
  const std::vector<std::size_t> sizes{1, small_block, small_block, 3 * mib + 1};
  std::vector<void*> blocks;
  for (const std::size_t bytes : sizes) {
    blocks.push_back(made.resource.allocate_sync(bytes));
    EXPECT_TRUE(keeps_data(blocks.back(), bytes, this->stream, blocks.size()));
  }
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    EXPECT_TRUE(reads_as(blocks[i], sizes[i], i + 1, this->other_stream));
    made.resource.deallocate_sync(blocks[i], sizes[i]);
  }
}

TYPED_TEST(AnyResource, PowerOfTwoAlignmentsUpTo256AreServed) {
  const TypeParam made;
  void* neighbour = made.resource.allocate(1, 1);
  for (std::size_t alignment = 1; alignment <= 256; alignment *= 2) {
    void* block = made.resource.allocate(3, alignment);
    EXPECT_NE(block, nullptr);
    EXPECT_EQ(address_of(block) % max_alignment, 0U);
    made.resource.deallocate(block, 3, alignment);
  }
  made.resource.deallocate(neighbour, 1, 1);
}

TYPED_TEST(AnyResource, OtherAlignmentsAreInvalidWhateverTheSize) {
  const TypeParam made;
  for (const std::size_t alignment : {0, 3, 96, 257, 512}) {
    EXPECT_THROW(static_cast<void>(made.resource.allocate_sync(8, alignment)),
                 std::invalid_argument);
    EXPECT_THROW(static_cast<void>(made.resource.allocate_sync(0, alignment)),
                 std::invalid_argument);
  }
}

TYPED_TEST(AnyResource, ZeroBytesAreANullPointer) {
  const TypeParam made;
  EXPECT_EQ(made.resource.allocate_sync(0), nullptr);
  made.resource.deallocate_sync(nullptr, 0);
}

TYPED_TEST(AnyResource, LackOfMemoryIsBadAllocAndDoesNoHarm) {
  const TypeParam made;
  EXPECT_THROW(static_cast<void>(made.resource.allocate_sync(std::size_t{1} << 50)),
               std::bad_alloc);
  void* block = made.resource.allocate_sync(small_block);
  EXPECT_TRUE(keeps_data(block, small_block, this->stream));
  made.resource.deallocate_sync(block, small_block);
}

TYPED_TEST(AnyResource, OnlyPoolsMakeResourcesUnequal) {
  const TypeParam one;
  const TypeParam another;
  const auto same = one.resource;
  constexpr bool has_no_pool = std::is_same_v<TypeParam, Plain>;
  EXPECT_TRUE(same == one.resource);
  EXPECT_FALSE(same != one.resource);
  EXPECT_EQ(one.resource == another.resource, has_no_pool);
  EXPECT_EQ(one.resource != another.resource, !has_no_pool);
}

TYPED_TEST(AnyResource, AllocationDoesNotWaitForOtherWork) {
  const TypeParam made;
  const auto gate = this->hold(this->stream);
  const auto legacy_gate = this->hold(CU_STREAM_LEGACY);
  void* block = made.resource.allocate_sync(large_block);
  EXPECT_EQ(cuStreamQuery(this->stream), CUDA_ERROR_NOT_READY);
  gate->open();
  legacy_gate->open();
  made.resource.deallocate_sync(block, large_block);
}

TYPED_TEST(AnyResource, ThreadWithNoContextIsServedAndLeftWithNone) {
  std::thread([this] {
    {
      const TypeParam made;
      void* block = made.resource.allocate_sync(small_block);
      EXPECT_EQ(current_context(), nullptr);
      this->on_another_thread([&] { EXPECT_TRUE(keeps_data(block, small_block, this->stream)); });
      made.resource.deallocate_sync(block, small_block);
    }
    EXPECT_EQ(current_context(), nullptr);
  }).join();
}

TYPED_TEST(AnyResource, ThreadsShareOneResource) {
  const TypeParam made;
  std::vector<std::jthread> threads;
  for (unsigned char mark = 1; mark <= 4; ++mark) {
    threads.emplace_back([&, mark, own = this->new_stream()] {
      EXPECT_OK(cuCtxSetCurrent(this->context));
      for (std::size_t round = 1; round <= 20; ++round) {
        void* block = made.resource.allocate_sync(round * small_block);
        EXPECT_TRUE(keeps_data(block, round * small_block, own, mark));
        made.resource.deallocate_sync(block, round * small_block);
      }
    });
  }
}

TYPED_TEST(AnyResource, NewResourceWorksAfterADeviceReset) {
  for (int life = 0; life < 2; ++life) {
    if (life > 0) this->reset_device();
    const TypeParam made;
    void* block = made.resource.allocate_sync(small_block);
    EXPECT_TRUE(keeps_data(block, small_block, this->stream));
    made.resource.deallocate_sync(block, small_block);
  }
}

template <class Kind>
class PoolResource : public DriverTest {};
using PoolKinds = testing::Types<OnDevice, Pinned>;
TYPED_TEST_SUITE(PoolResource, PoolKinds, );

TYPED_TEST(PoolResource, StreamOrderedCallsDoNotWaitForTheStream) {
  const TypeParam made;
  const auto gate = this->hold(this->stream);
  for (const std::size_t bytes : {small_block, large_block, small_block, large_block}) {
    made.resource.deallocate(this->stream, made.resource.allocate(this->stream, bytes), bytes);
  }
  EXPECT_EQ(made.pool.used_bytes(), 0U);
}

TYPED_TEST(PoolResource, BlockWithPendingWorkIsNotHandedOut) {
  for (const std::size_t bytes : {small_block, large_block}) {
    const TypeParam made;
    const DeviceBuffer result(bytes);
    void* first = made.resource.allocate(this->stream, bytes);
    EXPECT_TRUE(keeps_data(first, bytes, this->stream, 1));
    const auto gate = this->hold(this->stream);
    copy(result.at(), first, bytes, this->stream);
    made.resource.deallocate(this->stream, first, bytes);

    void* on_stream = made.resource.allocate(this->other_stream, bytes);
    void* synchronous = made.resource.allocate_sync(bytes);
    EXPECT_NE(on_stream, first);
    EXPECT_NE(synchronous, first);
    gate->open();
    EXPECT_TRUE(reads_as(result.at(), bytes, 1, this->stream));
    made.resource.deallocate(this->other_stream, on_stream, bytes);
    made.resource.deallocate_sync(synchronous, bytes);
  }
}

TYPED_TEST(PoolResource, NewStreamDoesNotOvertakeTheWorkOfADestroyedOne) {
  const TypeParam made;
  const DeviceBuffer buffer(2 * small_block);
  EXPECT_TRUE(keeps_data(buffer.at(small_block), small_block, this->stream, 2));
  CUstream doomed = this->new_stream();
  void* first = made.resource.allocate(doomed, small_block);
  EXPECT_TRUE(keeps_data(first, small_block, doomed, 1));
  const auto gate = this->hold(doomed);
  copy(buffer.at(), first, small_block, doomed);
  made.resource.deallocate(doomed, first, small_block);
  this->destroy(doomed);
  made.resource.deallocate_sync(made.resource.allocate_sync(1), 1);

  CUstream heir = this->new_stream();
  void* second = made.resource.allocate(heir, small_block);
  copy(second, buffer.at(small_block), small_block, heir);
  let_run(heir);
  gate->open();
  made.resource.deallocate(heir, second, small_block);
  EXPECT_OK(cuCtxSynchronize());
  EXPECT_TRUE(reads_as(buffer.at(), small_block, 1, this->stream));
}

TYPED_TEST(PoolResource, CompletedFreesAreReused) {
  const TypeParam made;
  for (int round = 0; round < 40; ++round) {
    void* block = made.resource.allocate_async(large_block, 8, this->stream);
    made.resource.deallocate_async(block, large_block, 8, this->stream);
    EXPECT_OK(cuStreamSynchronize(this->stream));
  }
  EXPECT_LE(made.pool.reserved_bytes(), pool_limit);
}

TYPED_TEST(PoolResource, SynchronousAndStreamOrderedCallsMix) {
  const TypeParam made;
  void* synchronous = made.resource.allocate_sync(small_block);
  void* on_stream = made.resource.allocate(this->stream, large_block);
  EXPECT_EQ(made.pool.used_bytes(), small_block + large_block);
  EXPECT_TRUE(keeps_data(on_stream, large_block, this->stream));
  made.resource.deallocate(this->stream, synchronous, small_block);
  made.resource.deallocate_sync(on_stream, large_block);
  EXPECT_OK(cuStreamSynchronize(this->stream));
  EXPECT_EQ(made.pool.used_bytes(), 0U);
}

TYPED_TEST(PoolResource, StreamOrderedAllocationChecksItsArguments) {
  const TypeParam made;
  EXPECT_THROW(static_cast<void>(made.resource.allocate(this->stream, 8, 512)),
               std::invalid_argument);
  EXPECT_EQ(made.resource.allocate(this->stream, 0), nullptr);
}

TYPED_TEST(PoolResource, ThreadWithNoContextCanUseAnyStream) {
  const TypeParam made;
  for (CUstream each : {this->stream, CUstream{}, CU_STREAM_PER_THREAD}) {
    std::thread([&] {
      void* block = made.resource.allocate(each, small_block);
      EXPECT_EQ(made.pool.used_bytes(), small_block);
      made.resource.deallocate(each, block, small_block);
      EXPECT_EQ(made.pool.used_bytes(), 0U);
      EXPECT_EQ(current_context(), nullptr);
    }).join();
  }
}

TYPED_TEST(PoolResource, InitialSizeIsReservedAndThenUsed) {
  const TypeParam made({.initial_size = 40 * mib});
  const std::size_t reserved = made.pool.reserved_bytes();
  EXPECT_GE(reserved, 40 * mib);
  EXPECT_EQ(made.pool.used_bytes(), 0U);
  void* block = made.resource.allocate(this->stream, 36 * mib);
  EXPECT_EQ(made.pool.reserved_bytes(), reserved);
  made.resource.deallocate(this->stream, block, 36 * mib);
}

TYPED_TEST(PoolResource, ImpossibleInitialSizeIsRefused) {
  EXPECT_THROW(TypeParam({.initial_size = pool_limit + 1, .max_size = pool_limit}),
               std::invalid_argument);
  EXPECT_THROW(TypeParam({.initial_size = std::size_t{1} << 50}), std::bad_alloc);
}

TYPED_TEST(PoolResource, MaximumSizeIsEnforced) {
  const TypeParam made({.max_size = pool_limit});
  void* block = made.resource.allocate_sync(40 * mib);
  EXPECT_THROW(static_cast<void>(made.resource.allocate(this->stream, 40 * mib)), std::bad_alloc);
  made.resource.deallocate_sync(block, 40 * mib);
  made.resource.deallocate_sync(made.resource.allocate_sync(40 * mib), 40 * mib);
}

TYPED_TEST(PoolResource, IdleMemoryIsKeptUntilTrimmed) {
  TypeParam made;
  made.resource.deallocate_sync(made.resource.allocate_sync(large_block), large_block);
  made.resource.deallocate(this->stream, made.resource.allocate(this->stream, 1), 1);
  EXPECT_GE(made.pool.reserved_bytes(), large_block);
  made.pool.trim_to(large_block);
  EXPECT_GE(made.pool.reserved_bytes(), large_block);
  made.pool.trim_to(0);
  EXPECT_EQ(made.pool.reserved_bytes(), 0U);
}

TYPED_TEST(PoolResource, SynchronousDeallocationAppliesTheReleaseThreshold) {
  const TypeParam made({.release_threshold = 0});
  made.resource.deallocate_sync(made.resource.allocate_sync(large_block), large_block);
  EXPECT_EQ(made.pool.reserved_bytes(), 0U);
}

TYPED_TEST(PoolResource, SynchronousDeallocationBelowTheThresholdDoesNotWait) {
  const TypeParam made;
  const auto gate = this->hold(this->stream);
  made.resource.deallocate_sync(made.resource.allocate_sync(large_block), large_block);
  EXPECT_EQ(made.pool.used_bytes(), 0U);
}

TYPED_TEST(PoolResource, ResourceFollowsItsPoolThroughAMove) {
  TypeParam made;
  auto moved = std::move(made.pool);
  void* block = made.resource.allocate_sync(small_block);
  EXPECT_EQ(moved.used_bytes(), small_block);
  EXPECT_TRUE(made.resource == decltype(made.resource)(moved));
  made.resource.deallocate_sync(block, small_block);
}

TYPED_TEST(PoolResource, SynchronousCallsLeaveAnOpenCaptureIntact) {
  const TypeParam made;
  EXPECT_OK(cuStreamBeginCapture(this->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  made.resource.deallocate_sync(made.resource.allocate_sync(large_block), large_block);
  CUgraph graph = nullptr;
  ASSERT_EQ(cuStreamEndCapture(this->stream, &graph), CUDA_SUCCESS);
  EXPECT_OK(cuGraphDestroy(graph));
}

#if POOLSHIM_HAS_CCCL
TYPED_TEST(PoolResource, ResourceRefReachesThePool) {
  TypeParam made;
  const cuda::stream_ref on{this->stream};
#if CCCL_VERSION >= 3001000
  cuda::mr::resource_ref<cuda::mr::device_accessible> ref{made.resource};
  void* block = ref.allocate(on, small_block, 8);
  EXPECT_EQ(made.pool.used_bytes(), small_block);
  ref.deallocate(on, block, small_block, 8);
#else
  cuda::mr::async_resource_ref<cuda::mr::device_accessible> ref{made.resource};
  void* block = ref.allocate_async(small_block, 8, on);
  EXPECT_EQ(made.pool.used_bytes(), small_block);
  ref.deallocate_async(block, small_block, 8, on);
#endif
  EXPECT_EQ(made.pool.used_bytes(), 0U);
}
#endif

using DevicePool = DriverTest;

TEST_F(DevicePool, UnknownDeviceIsACudaError) {
  try {
    const device_memory_pool pool(1000);
    ADD_FAILURE() << "the pool was made";
  } catch (const cuda_error& error) {
    EXPECT_EQ(error.code(), CUDA_ERROR_INVALID_DEVICE) << error.what();
  }
}

TEST_F(DevicePool, SynchronousCallDoesNotWaitBehindAnotherThreadsFullPool) {
  device_memory_pool full_pool(0, {.max_size = pool_limit});
  device_memory_pool other_pool(0);
  device_memory_resource full(full_pool);
  device_memory_resource other(other_pool);
  void* unrelated = other.allocate_sync(small_block);
  void* block = full.allocate(stream, pool_limit);
  const auto gate = hold(stream);
  full.deallocate(stream, block, pool_limit);
  std::thread waiting([&] { full.deallocate_sync(full.allocate_sync(pool_limit), pool_limit); });
  let_run(stream);
  other.deallocate_sync(unrelated, small_block);
  gate->open();
  waiting.join();
}

TEST_F(DevicePool, BlockReusedOnABlockingStreamIsSafeElsewhereOnceThatStreamIsDone) {
  device_memory_pool pool(0);
  device_memory_resource resource(pool);
  // It is likely to get the handle of a non-blocking stream that the pool has known.
  CUstream earlier = nullptr;
  EXPECT_OK(cuStreamCreate(&earlier, CU_STREAM_NON_BLOCKING));
  resource.deallocate(earlier, resource.allocate(earlier, small_block), small_block);
  EXPECT_OK(cuStreamSynchronize(earlier));
  EXPECT_OK(cuStreamDestroy(earlier));
  CUstream blocking = new_stream(CU_STREAM_DEFAULT);
  void* block = resource.allocate(blocking, small_block);
  EXPECT_OK(cuStreamSynchronize(blocking));
  const auto gate = hold(CU_STREAM_LEGACY);
  fill(address_of(block), small_block, 1, CU_STREAM_LEGACY);
  resource.deallocate(blocking, block, small_block);
  void* next = resource.allocate(blocking, small_block);
  if (!let_run(blocking)) gate->open();
  EXPECT_OK(cuStreamSynchronize(blocking));
  fill(address_of(next), small_block, 2, stream);
  let_run(stream);
  gate->open();
  EXPECT_OK(cuStreamSynchronize(CU_STREAM_LEGACY));
  EXPECT_TRUE(holds(address_of(next), small_block, 2, stream));
  resource.deallocate(stream, next, small_block);
}

using PinnedPool = DriverTest;

TEST_F(PinnedPool, FullPoolThrowsRatherThanWaitForAPendingFree) {
  const Pinned made({.max_size = pool_limit});
  void* block = made.resource.allocate(stream, pool_limit);
  const auto gate = hold(stream);
  made.resource.deallocate(stream, block, pool_limit);
  EXPECT_THROW(static_cast<void>(made.resource.allocate(stream, pool_limit)), std::bad_alloc);
}

using HostAllocator = DriverTest;

TEST_F(HostAllocator, VectorMayBeDestroyedRightAfterItsCopyIsEnqueued) {
  constexpr unsigned char rounds = 4;
  pinned_memory_pool pool;
  for (const std::size_t bytes : {small_block, mib}) {
    const DeviceBuffer result(rounds * bytes);
    const auto gate = hold(stream);
    for (unsigned char round = 0; round < rounds; ++round) {
      PinnedBytes source(bytes, {pool, stream});
      write_on_cpu(source.data(), bytes, round + 1);
      copy(result.at(round * bytes), source.data(), bytes, stream);
    }
    gate->open();
    for (unsigned char round = 0; round < rounds; ++round) {
      EXPECT_TRUE(reads_as(result.at(round * bytes), bytes, round + 1, stream));
    }
  }
}

TEST_F(HostAllocator, IsEqualForOnePoolAndOneStream) {
  pinned_memory_pool pool;
  pinned_memory_pool other_pool;
  const host_allocator<int> allocator(pool, stream);
  EXPECT_TRUE(allocator == host_allocator<char>(allocator));
  EXPECT_TRUE(allocator != host_allocator<int>(pool, other_stream));
  EXPECT_TRUE(allocator != host_allocator<int>(other_pool, stream));
}

TEST_F(HostAllocator, FollowsTheMemoryInAMoveOrASwap) {
  pinned_memory_pool pool;
  PinnedBytes one(small_block, {pool, stream});
  PinnedBytes another(small_block, {pool, other_stream});
  const unsigned char* const data = one.data();
  one.swap(another);
  EXPECT_EQ(one.get_allocator().stream().get(), other_stream);
  one = std::move(another);
  EXPECT_EQ(one.data(), data);
  EXPECT_EQ(one.get_allocator().stream().get(), stream);
}

TEST_F(HostAllocator, SizeThatOverflowsIsRefused) {
  pinned_memory_pool pool;
  const host_allocator<std::uint64_t> allocator(pool, stream);
  EXPECT_THROW(
      static_cast<void>(allocator.allocate(std::numeric_limits<std::size_t>::max() / 8 + 2)),
      std::bad_array_new_length);
}

TEST(StreamView, StreamZeroIsTheDefaultStreamOfItsOwnFile) {
  EXPECT_EQ(stream_view(0).get(), CU_STREAM_LEGACY);
  EXPECT_EQ(per_thread::view_of(nullptr).get(), CU_STREAM_PER_THREAD);
  EXPECT_EQ(per_thread::view_of(CU_STREAM_LEGACY).get(), CU_STREAM_LEGACY);
}

}  // namespace
