// Bad pointers, sizes and arguments get the driver's codes and leave the pool intact.
#include "contract/fixture.hpp"

namespace contract {
namespace {

constexpr CUresult invalid_value = CUDA_ERROR_INVALID_VALUE;
constexpr int absent_device = 99;

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// After each test, a block from before it must be unharmed and allocation must still work.
class BadInput : public DriverTest {
 protected:
  void SetUp() override {
    DriverTest::SetUp();
    pool = new_pool();
    witness = allocate(small_block, pool, stream);
    fill(witness, small_block, 1, stream);
  }

  void TearDown() override {
    EXPECT_OK(cuDeviceSetMemPool(device, pool));
    EXPECT_TRUE(can_allocate(small_block, stream));
    EXPECT_TRUE(holds(witness, small_block, 1, stream));
    EXPECT_EQ(used(pool), small_block);
    EXPECT_OK(cuMemFreeAsync(witness, stream));
    DriverTest::TearDown();
  }

  CUmemoryPool pool = nullptr;
  CUdeviceptr witness = 0;
};

TEST_F(BadInput, AbsurdSizeIsOutOfMemoryAndGivesNull) {
  for (const std::size_t size : {std::size_t{1} << 50, SIZE_MAX}) {
    CUdeviceptr block = 1;
    EXPECT_EQ(cuMemAllocAsync(&block, size, stream), CUDA_ERROR_OUT_OF_MEMORY) << size;
    EXPECT_EQ(block, 0U);
    EXPECT_EQ(cuMemAllocFromPoolAsync(&block, size, pool, stream), CUDA_ERROR_OUT_OF_MEMORY);
  }
}

TEST_F(BadInput, InteriorPointerIsNotFreed) {
  for (const std::size_t offset : {1, 512}) {
    EXPECT_EQ(cuMemFreeAsync(witness + offset, stream), invalid_value) << offset;
    EXPECT_EQ(cuMemFree(witness + offset), invalid_value) << offset;
  }
}

TEST_F(BadInput, InteriorOfASynchronousAllocationIsNotFreed) {
  CUdeviceptr plain = 0;
  EXPECT_OK(cuMemAlloc(&plain, large_block));
  EXPECT_EQ(cuMemFreeAsync(plain + 512, stream), invalid_value);
  EXPECT_OK(cuMemFree(plain));
}

TEST_F(BadInput, BlockIsNotFreedTwice) {
  for (const std::size_t size : {small_block, large_block}) {
    SCOPED_TRACE(size);
    const CUdeviceptr block = allocate(size, pool, stream);
    EXPECT_OK(cuMemFreeAsync(block, stream));
    EXPECT_EQ(cuMemFreeAsync(block, stream), invalid_value);
    EXPECT_EQ(cuMemFreeAsync(block, other_stream), invalid_value);
    EXPECT_EQ(cuMemFree(block), invalid_value);
  }
}

TEST_F(BadInput, HostMemoryIsNotFreed) {
  const std::vector<char> pageable(kib);
  EXPECT_EQ(cuMemFreeAsync(address_of(pageable.data()), stream), invalid_value);
  void* pinned = nullptr;
  EXPECT_OK(cuMemHostAlloc(&pinned, kib, 0));
  EXPECT_EQ(cuMemFreeAsync(address_of(pinned), stream), invalid_value);
  EXPECT_OK(cuMemFreeHost(pinned));
}

TEST_F(BadInput, AsyncFreeOfManagedMemoryIsNotSupported) {
  CUdeviceptr managed = 0;
  EXPECT_OK(cuMemAllocManaged(&managed, kib, CU_MEM_ATTACH_GLOBAL));
  EXPECT_EQ(cuMemFreeAsync(managed, stream), CUDA_ERROR_NOT_SUPPORTED);
  EXPECT_OK(cuMemFree(managed));
}

TEST_F(BadInput, DefaultStreamNeedsACurrentContext) {
  EXPECT_OK(cuCtxSetCurrent(nullptr));
  CUdeviceptr block = 0;
  EXPECT_EQ(cuMemAllocAsync(&block, small_block, nullptr), CUDA_ERROR_INVALID_CONTEXT);
  EXPECT_EQ(cuMemFreeAsync(witness, nullptr), CUDA_ERROR_INVALID_CONTEXT);
  EXPECT_OK(cuCtxSetCurrent(context));
}

TEST_F(BadInput, DefaultPoolIsNotDestroyed) {
  EXPECT_EQ(cuMemPoolDestroy(default_pool()), invalid_value);
}

TEST_F(BadInput, StatisticsAreNotSet) {
  for (const auto mark : {CU_MEMPOOL_ATTR_USED_MEM_HIGH, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH}) {
    std::uint64_t one = 1;
    EXPECT_EQ(cuMemPoolSetAttribute(pool, mark, &one), invalid_value) << mark;
  }
  for (const auto now : {CU_MEMPOOL_ATTR_USED_MEM_CURRENT, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT}) {
    std::uint64_t zero = 0;
    EXPECT_EQ(cuMemPoolSetAttribute(pool, now, &zero), invalid_value) << now;
  }
}

TEST_F(BadInput, UnknownPoolAttributeIsInvalid) {
  std::uint64_t value = 0;
  EXPECT_EQ(cuMemPoolGetAttribute(pool, CUmemPool_attribute{}, &value), invalid_value);
  EXPECT_EQ(cuMemPoolSetAttribute(pool, CUmemPool_attribute{}, &value), invalid_value);
}

TEST_F(BadInput, AbsentDeviceHasNoPool) {
  CUmemoryPool found = nullptr;
  EXPECT_EQ(cuDeviceGetDefaultMemPool(&found, absent_device), CUDA_ERROR_INVALID_DEVICE);
  EXPECT_EQ(cuDeviceGetMemPool(&found, absent_device), invalid_value);
  EXPECT_EQ(cuDeviceSetMemPool(absent_device, pool), invalid_value);
}

TEST_F(BadInput, AbsentDeviceHasNoGraphMemory) {
  std::uint64_t value = 0;
  EXPECT_EQ(cuDeviceGetGraphMemAttribute(absent_device, CU_GRAPH_MEM_ATTR_USED_MEM_HIGH, &value),
            CUDA_ERROR_INVALID_DEVICE);
  EXPECT_EQ(cuDeviceGraphMemTrim(absent_device), CUDA_ERROR_INVALID_DEVICE);
}

TEST_F(BadInput, PoolNeedsAValidTypeAndLocation) {
  const auto create = [](CUmemAllocationType type, CUmemLocation location) {
    CUmemPoolProps properties{};
    properties.allocType = type;
    properties.location = location;
    CUmemoryPool made = nullptr;
    return cuMemPoolCreate(&made, &properties);
  };
  EXPECT_EQ(create(CU_MEM_ALLOCATION_TYPE_INVALID, device_location()), invalid_value);
  EXPECT_EQ(create(CU_MEM_ALLOCATION_TYPE_PINNED, CUmemLocation{}), invalid_value);
  EXPECT_EQ(create(CU_MEM_ALLOCATION_TYPE_PINNED, device_location(absent_device)), invalid_value);
}

TEST_F(BadInput, OwnDeviceCannotLoseAccess) {
  const CUmemAccessDesc access{device_location(), CU_MEM_ACCESS_FLAGS_PROT_NONE};
  EXPECT_EQ(cuMemPoolSetAccess(pool, &access, 1), CUDA_ERROR_INVALID_DEVICE);
}

TEST_F(BadInput, AbsentDeviceHasNoAccess) {
  CUmemAccessDesc access{device_location(absent_device), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  EXPECT_EQ(cuMemPoolSetAccess(pool, &access, 1), CUDA_ERROR_INVALID_DEVICE);
  EXPECT_EQ(cuMemPoolGetAccess(&access.flags, pool, &access.location), invalid_value);
}

#if CUDA_VERSION >= 13000
TEST_F(BadInput, CallsByLocationNeedAValidTypeAndLocation) {
  struct Case {
    const char* fault;
    CUmemLocation location;
    CUmemAllocationType type;
  };
  for (Case bad : {Case{"type", device_location(), CU_MEM_ALLOCATION_TYPE_INVALID},
                   Case{"location", CUmemLocation{}, CU_MEM_ALLOCATION_TYPE_PINNED},
                   Case{"device", device_location(absent_device), CU_MEM_ALLOCATION_TYPE_PINNED}}) {
    CUmemoryPool found = nullptr;
    EXPECT_EQ(cuMemGetDefaultMemPool(&found, &bad.location, bad.type), invalid_value) << bad.fault;
    EXPECT_EQ(cuMemGetMemPool(&found, &bad.location, bad.type), invalid_value) << bad.fault;
    EXPECT_EQ(cuMemSetMemPool(&bad.location, bad.type, pool), invalid_value) << bad.fault;
  }
}

TEST_F(BadInput, DevicePoolIsNotMadeCurrentForAnotherKindOfMemory) {
  CUmemLocation location = device_location();
  EXPECT_EQ(cuMemSetMemPool(&location, CU_MEM_ALLOCATION_TYPE_MANAGED, pool), invalid_value);
  EXPECT_EQ(current_pool(), default_pool());
}
#endif

TEST_F(BadInput, NullResultPointerIsInvalid) {
  const CUmemPoolProps properties = pool_properties();
  EXPECT_EQ(cuMemAllocAsync(nullptr, small_block, stream), invalid_value);
  EXPECT_EQ(cuMemAllocFromPoolAsync(nullptr, small_block, pool, stream), invalid_value);
  EXPECT_EQ(cuDeviceGetDefaultMemPool(nullptr, device), invalid_value);
  EXPECT_EQ(cuDeviceGetMemPool(nullptr, device), invalid_value);
  EXPECT_EQ(cuMemPoolCreate(nullptr, &properties), invalid_value);
  EXPECT_EQ(cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, nullptr), invalid_value);
}

TEST_F(BadInput, NullPoolIsInvalid) {
  CUdeviceptr block = 0;
  std::uint64_t value = 0;
  EXPECT_EQ(cuMemAllocFromPoolAsync(&block, small_block, nullptr, stream), invalid_value);
  EXPECT_EQ(cuDeviceSetMemPool(device, nullptr), invalid_value);
  EXPECT_EQ(cuMemPoolGetAttribute(nullptr, CU_MEMPOOL_ATTR_USED_MEM_HIGH, &value), invalid_value);
  EXPECT_EQ(cuMemPoolSetAttribute(nullptr, CU_MEMPOOL_ATTR_USED_MEM_HIGH, &value), invalid_value);
  EXPECT_EQ(cuMemPoolTrimTo(nullptr, 0), invalid_value);
  EXPECT_EQ(cuMemPoolDestroy(nullptr), invalid_value);
}

TEST_F(BadInput, NullPropertiesAreInvalid) {
  CUmemoryPool found = nullptr;
  EXPECT_EQ(cuMemPoolCreate(&found, nullptr), invalid_value);
}

TEST_F(BadInput, NullAttributeValueIsInvalid) {
  EXPECT_EQ(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, nullptr), invalid_value);
}

#if CUDA_VERSION >= 13000
TEST_F(BadInput, NullPoolCannotBeMadeCurrent) {
  CUmemLocation location = device_location();
  EXPECT_EQ(cuMemSetMemPool(&location, CU_MEM_ALLOCATION_TYPE_PINNED, nullptr), invalid_value);
}

TEST_F(BadInput, NullLocationOrResultIsInvalid) {
  CUmemoryPool found = nullptr;
  CUmemLocation location = device_location();
  EXPECT_EQ(cuMemGetMemPool(nullptr, &location, CU_MEM_ALLOCATION_TYPE_PINNED), invalid_value);
  EXPECT_EQ(cuMemGetMemPool(&found, nullptr, CU_MEM_ALLOCATION_TYPE_PINNED), invalid_value);
}
#endif

}  // namespace
}  // namespace contract
