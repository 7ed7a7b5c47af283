// Pools: their handles and attributes, what they count, what they keep and when they give way.
#include <array>

#include "contract/fixture.hpp"

namespace contract {
namespace {

constexpr std::array reuse_attributes{CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES,
                                      CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC,
                                      CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES};

int reuse_attribute(CUmemoryPool pool, CUmemPool_attribute which) {
  int value = -1;
  EXPECT_OK(cuMemPoolGetAttribute(pool, which, &value));
  return value;
}

void allocate_and_free(std::size_t bytes, CUmemoryPool pool, CUstream stream) {
  const CUdeviceptr block = allocate(bytes, pool, stream);
  fill(block, 1, 1, stream);
  fill(block + bytes - 1, 1, 1, stream);
  EXPECT_OK(cuMemFreeAsync(block, stream));
}

using Pool = DriverTest;

TEST_F(Pool, DefaultPoolIsCurrentAtFirst) {
  EXPECT_NE(default_pool(), nullptr);
  EXPECT_EQ(current_pool(), default_pool());
}

TEST_F(Pool, AllocationComesFromTheCurrentPool) {
  CUmemoryPool pool = new_pool();
  allocate_and_free(small_block, default_pool(), stream);
  EXPECT_OK(cuDeviceSetMemPool(device, pool));
  EXPECT_EQ(current_pool(), pool);
  EXPECT_NE(default_pool(), pool);
  const CUdeviceptr block = allocate(small_block, stream);
  EXPECT_EQ(used(pool), small_block);

  EXPECT_OK(cuDeviceSetMemPool(device, default_pool()));
  const CUdeviceptr later = allocate(small_block, stream);
  EXPECT_EQ(used(pool), small_block);
  EXPECT_OK(cuMemFreeAsync(block, stream));
  EXPECT_OK(cuMemFreeAsync(later, stream));
}

TEST_F(Pool, DestroyingTheCurrentPoolRestoresTheDefault) {
  CUmemoryPool pool = new_pool();
  EXPECT_OK(cuDeviceSetMemPool(device, pool));
  allocate_and_free(small_block, pool, stream);
  destroy(pool);
  EXPECT_EQ(current_pool(), default_pool());
  EXPECT_TRUE(can_allocate(small_block, stream));
}

TEST_F(Pool, BlocksOutliveTheirPool) {
  for (const std::size_t bytes : {small_block, large_block}) {
    CUmemoryPool pool = new_pool();
    const CUdeviceptr block = allocate(bytes, pool, stream);
    destroy(pool);
    EXPECT_OK(cuCtxSynchronize());
    fill(block, bytes, 1, stream);
    EXPECT_TRUE(holds(block, bytes, 1, stream));
    EXPECT_OK(cuMemFreeAsync(block, stream));
  }
}

TEST_F(Pool, PoolsStartWithAllReuseAndNoThreshold) {
  for (CUmemoryPool pool : {default_pool(), new_pool()}) {
    for (const auto which : reuse_attributes) EXPECT_EQ(reuse_attribute(pool, which), 1) << which;
    EXPECT_EQ(attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD), 0U);
  }
}

TEST_F(Pool, EachReuseAttributeIsSetAlone) {
  for (const auto changed : reuse_attributes) {
    CUmemoryPool pool = new_pool();
    int off = 0;
    EXPECT_OK(cuMemPoolSetAttribute(pool, changed, &off));
    for (const auto which : reuse_attributes) {
      EXPECT_EQ(reuse_attribute(pool, which), which == changed ? 0 : 1) << which;
    }
  }
}

TEST_F(Pool, ReleaseThresholdReadsBackFromItsOwnPool) {
  CUmemoryPool pool = new_pool();
  for (const std::uint64_t threshold : {12345UL, UINT64_MAX}) {
    set_release_threshold(pool, threshold);
    EXPECT_EQ(attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD), threshold);
    EXPECT_EQ(attribute(default_pool(), CU_MEMPOOL_ATTR_RELEASE_THRESHOLD), 0U);
  }
}

TEST_F(Pool, OwnDeviceHasAccessAndMayBeGrantedItAgain) {
  CUmemoryPool pool = new_pool();
  CUmemAccessDesc access{device_location(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemAccess_flags flags = CU_MEM_ACCESS_FLAGS_PROT_NONE;
  EXPECT_OK(cuMemPoolGetAccess(&flags, pool, &access.location));
  EXPECT_EQ(flags, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  EXPECT_OK(cuMemPoolSetAccess(pool, &access, 1));
}

#if CUDA_VERSION >= 13000
TEST_F(Pool, CallsByLocationAgreeWithCallsByDevice) {
  CUmemLocation location = device_location();
  CUmemoryPool pool = new_pool();
  CUmemoryPool found = nullptr;
  EXPECT_OK(cuMemSetMemPool(&location, CU_MEM_ALLOCATION_TYPE_PINNED, pool));
  EXPECT_EQ(current_pool(), pool);
  EXPECT_OK(cuMemGetMemPool(&found, &location, CU_MEM_ALLOCATION_TYPE_PINNED));
  EXPECT_EQ(found, pool);
  EXPECT_OK(cuMemGetDefaultMemPool(&found, &location, CU_MEM_ALLOCATION_TYPE_PINNED));
  EXPECT_EQ(found, default_pool());

  EXPECT_OK(cuDeviceSetMemPool(device, default_pool()));
  EXPECT_OK(cuMemGetMemPool(&found, &location, CU_MEM_ALLOCATION_TYPE_PINNED));
  EXPECT_EQ(found, default_pool());
}
#endif

TEST_F(Pool, MaxSizeLimitsLiveBytesUntilABlockIsFreed) {
  CUmemoryPool pool = new_pool(64 * mib);
  CUdeviceptr refused = 1;
  EXPECT_EQ(cuMemAllocFromPoolAsync(&refused, 128 * mib, pool, stream), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(refused, 0U);

  const CUdeviceptr first = allocate(32 * mib, pool, stream);
  const CUdeviceptr second = allocate(32 * mib, pool, stream);
  EXPECT_EQ(cuMemAllocFromPoolAsync(&refused, 32 * mib, pool, stream), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_LE(reserved(pool), 64 * mib);
  EXPECT_OK(cuMemFreeAsync(first, stream));
  allocate_and_free(32 * mib, pool, stream);
  EXPECT_OK(cuMemFreeAsync(second, stream));
}

using Statistics = DriverTest;

TEST_F(Statistics, NewPoolCountsNothing) {
  CUmemoryPool pool = new_pool();
  EXPECT_EQ(used(pool), 0U);
  EXPECT_EQ(reserved(pool), 0U);
  EXPECT_EQ(attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), 0U);
  EXPECT_EQ(attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH), 0U);
}

TEST_F(Statistics, UsedBytesAreTheBytesRequested) {
  CUmemoryPool pool = new_pool();
  const CUdeviceptr first = allocate(small_block, pool, stream);
  const CUdeviceptr second = allocate(large_block + 1, pool, other_stream);
  EXPECT_EQ(used(pool), small_block + large_block + 1);
  EXPECT_GE(reserved(pool), used(pool));
  EXPECT_OK(cuMemFreeAsync(first, stream));
  EXPECT_EQ(used(pool), large_block + 1);
  EXPECT_OK(cuMemFreeAsync(second, other_stream));
  EXPECT_EQ(used(pool), 0U);
}

TEST_F(Statistics, FirstReservationIsAtMost32MiB) {
  CUmemoryPool pool = new_pool();
  const CUdeviceptr block = allocate(1, pool, stream);
  EXPECT_GT(reserved(pool), 0U);
  EXPECT_LE(reserved(pool), 32 * mib);
  EXPECT_OK(cuMemFreeAsync(block, stream));
}

TEST_F(Statistics, HighWaterMarksOutlastFreesAndTrims) {
  CUmemoryPool pool = new_pool();
  const CUdeviceptr block = allocate(small_block, pool, stream);
  allocate_and_free(large_block, pool, stream);
  EXPECT_OK(cuMemFreeAsync(block, stream));
  EXPECT_OK(cuCtxSynchronize());
  EXPECT_OK(cuMemPoolTrimTo(pool, 0));
  EXPECT_EQ(attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), small_block + large_block);
  EXPECT_GE(attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH), small_block + large_block);
}

TEST_F(Statistics, ResetHighWaterMarksStartFromTheCurrentValues) {
  CUmemoryPool pool = new_pool();
  const CUdeviceptr block = allocate(small_block, pool, stream);
  allocate_and_free(128 * mib, pool, stream);
  EXPECT_OK(cuCtxSynchronize());
  EXPECT_OK(cuMemPoolTrimTo(pool, 0));

  std::uint64_t zero = 0;
  EXPECT_OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, &zero));
  EXPECT_OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &zero));
  EXPECT_EQ(attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), small_block);
  EXPECT_EQ(attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH), reserved(pool));

  allocate_and_free(small_block, pool, stream);
  EXPECT_EQ(attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), 2 * small_block);
  EXPECT_OK(cuMemFreeAsync(block, stream));
}

using ZeroThreshold = DriverTest;

TEST_F(ZeroThreshold, ContextSynchronisationReleasesEverything) {
  CUmemoryPool pool = new_pool();
  allocate_and_free(small_block, pool, stream);
  allocate_and_free(large_block, pool, other_stream);
  EXPECT_OK(cuCtxSynchronize());
  EXPECT_EQ(reserved(pool), 0U);
}

TEST_F(ZeroThreshold, StreamSynchronisationReleasesEverything) {
  CUmemoryPool pool = new_pool();
  allocate_and_free(small_block, pool, stream);
  allocate_and_free(large_block, pool, stream);
  EXPECT_OK(cuStreamSynchronize(stream));
  EXPECT_EQ(reserved(pool), 0U);
}

TEST_F(ZeroThreshold, EventSynchronisationReleasesALargeBlock) {
  CUmemoryPool pool = new_pool();
  allocate_and_free(large_block, pool, stream);
  EXPECT_OK(cuEventSynchronize(record(stream)));
  EXPECT_EQ(reserved(pool), 0U);
}

// Gives a pool that keeps everything, with 256 MiB idle in it.
class Retention : public DriverTest {
 protected:
  static constexpr std::size_t piece = 64 * mib;
  static constexpr std::size_t idle = 4 * piece;

  void SetUp() override {
    DriverTest::SetUp();
    pool = new_pool();
    set_release_threshold(pool, UINT64_MAX);
    std::array<CUdeviceptr, idle / piece> blocks{};
    for (CUdeviceptr& block : blocks) block = allocate(piece, pool, stream);
    for (const CUdeviceptr block : blocks) EXPECT_OK(cuMemFreeAsync(block, stream));
    EXPECT_OK(cuCtxSynchronize());
  }

  CUmemoryPool pool = nullptr;
};

TEST_F(Retention, IdleMemoryIsKeptAndServesAnyStream) {
  const std::uint64_t kept = reserved(pool);
  EXPECT_GE(kept, idle);
  allocate_and_free(piece, pool, other_stream);
  EXPECT_EQ(reserved(pool), kept);
}

TEST_F(Retention, LowerThresholdTakesEffectAtTheNextSynchronisation) {
  set_release_threshold(pool, 2 * piece);
  allocate_and_free(large_block, pool, stream);
  EXPECT_OK(cuCtxSynchronize());
  EXPECT_GE(reserved(pool), piece);
  EXPECT_LT(reserved(pool), idle);
}

TEST_F(Retention, TrimToZeroReleasesEverything) {
  allocate_and_free(small_block, pool, stream);
  EXPECT_OK(cuCtxSynchronize());
  EXPECT_OK(cuMemPoolTrimTo(pool, 0));
  EXPECT_EQ(reserved(pool), 0U);
}

TEST_F(Retention, TrimKeepsAtLeastWhatItIsAskedTo) {
  const std::uint64_t kept = reserved(pool);
  EXPECT_OK(cuMemPoolTrimTo(pool, 2 * kept));
  EXPECT_EQ(reserved(pool), kept);
  EXPECT_OK(cuMemPoolTrimTo(pool, piece + mib));
  EXPECT_GE(reserved(pool), piece + mib);
  EXPECT_LT(reserved(pool), kept);
}

TEST_F(Retention, TrimSparesLiveBlocks) {
  const CUdeviceptr block = allocate(small_block, pool, stream);
  fill(block, small_block, 1, stream);
  EXPECT_OK(cuCtxSynchronize());
  EXPECT_OK(cuMemPoolTrimTo(pool, 0));
  EXPECT_LT(reserved(pool), idle);
  EXPECT_TRUE(holds(block, small_block, 1, stream));
  EXPECT_OK(cuMemFreeAsync(block, stream));
}

// Two blocks of `most` bytes do not fit on the card together.
class Pressure : public DriverTest {
 protected:
  void SetUp() override {
    DriverTest::SetUp();
    pool = new_pool();
    set_release_threshold(pool, UINT64_MAX);
    most = share_of_card(60);
  }

  CUmemoryPool pool = nullptr;
  std::size_t most = 0;
};

TEST_F(Pressure, GrowingRequestsSucceedWhenEachIsFreedBeforeTheNext) {
  const std::size_t tenth = share_of_card(10);
  for (std::size_t tenths = 1; tenths <= 9; ++tenths) {
    SCOPED_TRACE(tenths);
    allocate_and_free(tenths * tenth, pool, stream);
  }
}

TEST_F(Pressure, IdleMemoryYieldsToSynchronousAllocation) {
  allocate_and_free(most, pool, stream);
  EXPECT_OK(cuStreamSynchronize(stream));
  CUdeviceptr plain = 0;
  EXPECT_OK(cuMemAlloc(&plain, most));
  EXPECT_OK(cuMemFree(plain));
}

TEST_F(Pressure, IdleMemoryYieldsToAnotherPool) {
  allocate_and_free(most, pool, stream);
  EXPECT_OK(cuStreamSynchronize(stream));
  allocate_and_free(most, new_pool(), stream);
}

TEST_F(Pressure, DestroyedPoolGivesItsMemoryBackWithItsLastBlock) {
  const CUdeviceptr block = allocate(most, pool, stream);
  destroy(pool);
  EXPECT_OK(cuMemFreeAsync(block, stream));
  EXPECT_OK(cuCtxSynchronize());
  allocate_and_free(most, new_pool(), stream);
}

TEST_F(Pressure, SynchronousAllocationFreedAsynchronouslyComesBack) {
  for (int round = 0; round < 2; ++round) {
    CUdeviceptr plain = 0;
    EXPECT_OK(cuMemAlloc(&plain, most)) << "round " << round;
    EXPECT_OK(cuMemFreeAsync(plain, stream));
    EXPECT_OK(cuStreamSynchronize(stream));
  }
}

TEST_F(Pressure, RunningOutLeavesEverythingUsable) {
  const CUdeviceptr block = allocate(most, pool, stream);
  fill(block, kib, 1, stream);
  CUdeviceptr refused = 1;
  EXPECT_EQ(cuMemAllocFromPoolAsync(&refused, most, pool, stream), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(refused, 0U);
  EXPECT_EQ(used(pool), most);
  EXPECT_TRUE(holds(block, kib, 1, stream));
  EXPECT_TRUE(can_allocate(large_block, other_stream));
  EXPECT_OK(cuMemFreeAsync(block, stream));
}

}  // namespace
}  // namespace contract
