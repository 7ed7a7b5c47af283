// One block at a time: allocating it, freeing it, and asking what it is.
#include <algorithm>
#include <array>
#include <set>

#include "contract/fixture.hpp"

namespace contract {
namespace {

using Allocation = DriverTest;

TEST_F(Allocation, DeviceReportsMemoryPools) {
  int supported = 0;
  EXPECT_OK(cuDeviceGetAttribute(&supported, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, device));
  EXPECT_EQ(supported, 1);
}

TEST_F(Allocation, BlockOfAnySizeHoldsWhatWasWritten) {
  for (const std::size_t bytes : {1UL, 511UL, 513UL, 4 * kib, mib - 1, 2 * mib, 33 * mib + 1}) {
    EXPECT_TRUE(can_allocate(bytes, stream)) << bytes << " bytes";
  }
}

TEST_F(Allocation, DefaultStreamsAllocate) {
  for (CUstream each : {CUstream{}, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD}) {
    EXPECT_TRUE(can_allocate(small_block, each)) << "stream " << each;
    EXPECT_TRUE(can_allocate(large_block, each)) << "stream " << each;
  }
}

TEST_F(Allocation, SizeZeroGivesNull) {
  CUdeviceptr block = 1;
  EXPECT_OK(cuMemAllocAsync(&block, 0, stream));
  EXPECT_EQ(block, 0U);
  block = 1;
  EXPECT_OK(cuMemAllocFromPoolAsync(&block, 0, new_pool(), stream));
  EXPECT_EQ(block, 0U);
}

TEST_F(Allocation, FreeOfNullSucceeds) { EXPECT_OK(cuMemFreeAsync(0, stream)); }

TEST_F(Allocation, OneByteBlocksAreDistinctAndAlignedTo512) {
  std::set<CUdeviceptr> blocks;
  for (int i = 0; i < 16; ++i) blocks.insert(allocate(1, stream));
  EXPECT_EQ(blocks.size(), 16U);
  for (const CUdeviceptr block : blocks) {
    EXPECT_EQ(block % 512, 0U);
    EXPECT_OK(cuMemFreeAsync(block, stream));
  }
}

TEST_F(Allocation, LiveBlocksKeepTheirBytesWhileOthersComeAndGo) {
  struct Block {
    CUdeviceptr address = 0;
    std::size_t bytes = 0;
    unsigned char value = 0;
  };
  std::array<Block, 16> blocks{};
  for (std::size_t step = 0; step < 200; ++step) {
    Block& block = blocks[step * step % 31 % blocks.size()];
    if (block.address) {
      EXPECT_TRUE(holds(block.address, block.bytes, block.value, stream)) << "step " << step;
    }
    EXPECT_OK(cuMemFreeAsync(block.address, stream));
    block.bytes = (std::size_t{1} << (step * 7 % 22)) + step;
    block.value = static_cast<unsigned char>(step);
    block.address = allocate(block.bytes, stream);
    fill(block.address, block.bytes, block.value, stream);
  }
  for (const Block& block : blocks) EXPECT_OK(cuMemFreeAsync(block.address, stream));
}

// After the first block, the second starts in one piece of backing and ends in another.
TEST_F(Allocation, CopiesAndMemsetsWorkAcrossPiecesOfBacking) {
  constexpr std::size_t pitch = mib;
  constexpr std::size_t rows = 40;
  CUmemoryPool pool = new_pool();
  const CUdeviceptr first = allocate(mib, pool, stream);
  const CUdeviceptr source = allocate(pitch * rows, pool, stream);
  const CUdeviceptr target = allocate(pitch * rows, pool, stream);

  fill(source, pitch * rows, 1, stream);
  EXPECT_OK(cuMemcpyDtoDAsync(target, source, pitch * rows, stream));
  EXPECT_TRUE(holds(target, pitch * rows, 1, stream));

  CUDA_MEMCPY2D copy{};
  copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
  copy.srcDevice = source;
  copy.dstDevice = target;
  copy.srcPitch = copy.dstPitch = copy.WidthInBytes = pitch;
  copy.Height = rows;
  fill(source, pitch * rows, 2, stream);
  EXPECT_OK(cuMemcpy2DAsync(&copy, stream));
  EXPECT_TRUE(holds(target, pitch * rows, 2, stream));
  for (const CUdeviceptr block : {first, source, target}) EXPECT_OK(cuMemFreeAsync(block, stream));
}

using MixedPair = DriverTest;

TEST_F(MixedPair, SynchronousFreeReturnsBlockToItsPool) {
  CUmemoryPool pool = new_pool();
  for (const std::size_t bytes : {small_block, large_block}) {
    const CUdeviceptr block = allocate(bytes, pool, stream);
    EXPECT_OK(cuStreamSynchronize(stream));
    EXPECT_OK(cuMemFree(block));
    EXPECT_EQ(used(pool), 0U) << bytes << " bytes";
  }
}

TEST_F(MixedPair, AsyncFreeReleasesSynchronousAllocation) {
  CUdeviceptr block = 0;
  EXPECT_OK(cuMemAlloc(&block, large_block));
  fill(block, large_block, 1, stream);
  EXPECT_OK(cuMemFreeAsync(block, stream));
  EXPECT_OK(cuCtxSynchronize());
  EXPECT_EQ(cuMemFree(block), CUDA_ERROR_INVALID_VALUE);
}

// The attributes are of 1 to 8 bytes.
std::uint64_t pointer_attribute(CUdeviceptr address, CUpointer_attribute which) {
  std::uint64_t value = 0;
  EXPECT_OK(cuPointerGetAttribute(&value, which, address)) << "attribute " << which;
  return value;
}

// Gives a block that is not the first in its backing.
class Identity : public DriverTest {
 protected:
  void SetUp() override {
    DriverTest::SetUp();
    pool = new_pool();
    neighbour = allocate(small_block, pool, stream);
    block = allocate(small_block, pool, stream);
    EXPECT_OK(cuStreamSynchronize(stream));
  }

  void TearDown() override {
    EXPECT_OK(cuMemFreeAsync(neighbour, stream));
    EXPECT_OK(cuMemFreeAsync(block, stream));
    DriverTest::TearDown();
  }

  CUmemoryPool pool = nullptr;
  CUdeviceptr neighbour = 0;
  CUdeviceptr block = 0;
};

TEST_F(Identity, AddressRangeIsTheBlockAsRequested) {
  for (const std::size_t offset : {0UL, 1UL, small_block - 1}) {
    CUdeviceptr base = 0;
    std::size_t bytes = 0;
    EXPECT_OK(cuMemGetAddressRange(&base, &bytes, block + offset));
    EXPECT_EQ(base, block) << "offset " << offset;
    EXPECT_EQ(bytes, small_block) << "offset " << offset;
  }
}

TEST_F(Identity, AddressRangeResultsAreOptional) {
  CUdeviceptr base = 0;
  std::size_t bytes = 0;
  EXPECT_OK(cuMemGetAddressRange(&base, nullptr, block));
  EXPECT_OK(cuMemGetAddressRange(nullptr, &bytes, block));
  EXPECT_EQ(base, block);
  EXPECT_EQ(bytes, small_block);
}

TEST_F(Identity, RangeAttributesDescribeTheBlock) {
  EXPECT_EQ(pointer_attribute(block + 7, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR), block);
  EXPECT_EQ(pointer_attribute(block + 7, CU_POINTER_ATTRIBUTE_RANGE_SIZE), small_block);
}

TEST_F(Identity, BlockIsPlainMemoryOfItsDevice) {
  EXPECT_EQ(pointer_attribute(block, CU_POINTER_ATTRIBUTE_MEMORY_TYPE), CU_MEMORYTYPE_DEVICE);
  EXPECT_EQ(pointer_attribute(block, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL), 0U);
  EXPECT_EQ(pointer_attribute(block, CU_POINTER_ATTRIBUTE_IS_MANAGED), 0U);
  EXPECT_EQ(pointer_attribute(block + 7, CU_POINTER_ATTRIBUTE_DEVICE_POINTER), block + 7);
}

TEST_F(Identity, BlockHasNoContext) {
  CUcontext owner = context;
  EXPECT_OK(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, block));
  EXPECT_EQ(owner, nullptr);
}

TEST_F(Identity, BlockNamesItsPool) { EXPECT_EQ(pool_of(block + 7), pool); }

TEST_F(Identity, SynchronousAllocationHasAContextAndNoPool) {
  CUdeviceptr plain = 0;
  EXPECT_OK(cuMemAlloc(&plain, small_block));
  EXPECT_EQ(pointer_attribute(plain, CU_POINTER_ATTRIBUTE_CONTEXT),
            reinterpret_cast<std::uintptr_t>(context));
  EXPECT_EQ(pool_of(plain), nullptr);
  EXPECT_OK(cuMemFree(plain));
}

TEST_F(Identity, BufferIdCoversTheBlockAndNeverRepeats) {
  std::set ids{pointer_attribute(neighbour, CU_POINTER_ATTRIBUTE_BUFFER_ID)};
  for (int round = 0; round < 4; ++round) {
    const std::uint64_t id = pointer_attribute(block, CU_POINTER_ATTRIBUTE_BUFFER_ID);
    EXPECT_EQ(pointer_attribute(block + 7, CU_POINTER_ATTRIBUTE_BUFFER_ID), id);
    EXPECT_TRUE(ids.insert(id).second) << "id " << id << " in round " << round;
    EXPECT_OK(cuMemFreeAsync(block, stream));
    block = allocate(small_block, pool, stream);
  }
}

TEST_F(Identity, AttributesReadTogetherEqualThoseReadSingly) {
  std::array which{CU_POINTER_ATTRIBUTE_CONTEXT,          CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                   CU_POINTER_ATTRIBUTE_BUFFER_ID,        CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                   CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE};
  std::array<std::uint64_t, which.size()> values{};
  std::array<void*, which.size()> targets{};
  std::transform(values.begin(), values.end(), targets.begin(), [](auto& value) { return &value; });
  EXPECT_OK(cuPointerGetAttributes(which.size(), which.data(), targets.data(), block));
  for (std::size_t i = 0; i < which.size(); ++i) {
    EXPECT_EQ(values[i], pointer_attribute(block, which[i])) << "attribute " << which[i];
  }
}

using Sharing = Identity;

TEST_F(Sharing, LegacyIpcExportIsRefused) {
  CUipcMemHandle handle{};
  EXPECT_EQ(cuIpcGetMemHandle(&handle, neighbour), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuIpcGetMemHandle(&handle, block), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Sharing, BlockClaimsNeitherLegacyIpcNorRdma) {
  EXPECT_EQ(pointer_attribute(block, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE), 0U);
  EXPECT_EQ(pointer_attribute(block, CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE), 0U);
}

TEST_F(Sharing, AllocationHandleIsRefused) {
  CUmemGenericAllocationHandle handle = 0;
  EXPECT_EQ(cuMemRetainAllocationHandle(&handle, reinterpret_cast<void*>(block)),
            CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Sharing, PoolWithoutHandleTypesIsNotExported) {
  int descriptor = -1;
  EXPECT_EQ(cuMemPoolExportToShareableHandle(&descriptor, pool,
                                             CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
            CUDA_ERROR_INVALID_VALUE);
  CUmemPoolPtrExportData exported{};
  EXPECT_EQ(cuMemPoolExportPointer(&exported, block), CUDA_ERROR_INVALID_VALUE);
}

}  // namespace
}  // namespace contract
