// Pools of host memory, generic and on a NUMA node.
#include <cstdint>

#include "contract/host_memory.hpp"

namespace contract {
namespace {

class HostPool : public DriverTest, public testing::WithParamInterface<CUmemLocationType> {
 protected:
  void SetUp() override {
    DriverTest::SetUp();
    pool = create_host_pool(location);
    ASSERT_NE(pool, nullptr);
  }

  void TearDown() override {
    EXPECT_OK(cuMemPoolDestroy(pool));
    DriverTest::TearDown();
  }

  // The CPU may use the driver's blocks only once the stream has reached their allocation.
  CUdeviceptr filled_block(std::size_t size, unsigned char value, CUmemoryPool from) {
    const CUdeviceptr block = allocate(size, from, stream);
    EXPECT_OK(cuStreamSynchronize(stream));
    write_on_cpu(as_pointer(block), size, value);
    return block;
  }

  void expect_round_trip(CUmemoryPool from) {
    const DeviceBuffer on_device(mib);
    const CUdeviceptr source = filled_block(mib, 5, from);
    const CUdeviceptr target = filled_block(mib, 0, from);
    EXPECT_OK(cuMemcpyHtoDAsync(on_device.address, as_pointer(source), mib, stream));
    EXPECT_OK(cuMemFreeAsync(source, stream));
    EXPECT_OK(cuMemcpyDtoHAsync(as_pointer(target), on_device.address, mib, stream));
    EXPECT_OK(cuStreamSynchronize(stream));
    EXPECT_TRUE(is_all(as_pointer(target), mib, 5));
    EXPECT_OK(cuMemFreeAsync(target, stream));
  }

  [[nodiscard]] CUmemAccess_flags access_from(CUmemLocation from) const {
    CUmemAccess_flags flags = CU_MEM_ACCESS_FLAGS_PROT_READ;
    EXPECT_OK(cuMemPoolGetAccess(&flags, pool, &from));
    return flags;
  }

  CUmemLocation location{GetParam(), 0};
  CUmemoryPool pool = nullptr;
};

#define INSTANTIATE_AT_EACH_LOCATION(suite)                                               \
  INSTANTIATE_TEST_SUITE_P(                                                               \
      , suite, testing::Values(generic_host.type, numa_host.type), [](const auto& each) { \
        return std::string(each.param == generic_host.type ? "generic" : "numa");         \
      })

INSTANTIATE_AT_EACH_LOCATION(HostPool);

TEST_P(HostPool, BlocksCarryBytesToTheDeviceAndBack) { expect_round_trip(pool); }

TEST_P(HostPool, AttributesFollowItsUse) {
  EXPECT_EQ(attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD), 0U);
  set_release_threshold(pool, 64 * mib);
  EXPECT_EQ(attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD), 64 * mib);
  EXPECT_EQ(reserved(pool), 0U);

  const CUdeviceptr block = allocate(5000, pool, stream);
  EXPECT_EQ(used(pool), 5000U);
  EXPECT_EQ(reserved(pool), 32 * mib);
  EXPECT_OK(cuMemFreeAsync(block, stream));
  EXPECT_OK(cuCtxSynchronize());
  EXPECT_EQ(used(pool), 0U);
  EXPECT_EQ(attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), 5000U);
  EXPECT_EQ(reserved(pool), 32 * mib);
  EXPECT_OK(cuMemPoolTrimTo(pool, 0));
  EXPECT_EQ(reserved(pool), 0U);
}

TEST_P(HostPool, DeviceHasAccessOnlyOnceItIsGranted) {
  EXPECT_EQ(access_from(device_location()), CU_MEM_ACCESS_FLAGS_PROT_NONE);
  EXPECT_OK(set_pool_access(pool, device_location(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
  EXPECT_EQ(access_from(device_location()), CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
}

TEST_P(HostPool, HostAccessCannotBeRevoked) {
  EXPECT_EQ(set_pool_access(pool, location, CU_MEM_ACCESS_FLAGS_PROT_NONE),
            CUDA_ERROR_NOT_SUPPORTED);
  EXPECT_EQ(access_from(location), CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
}

TEST_P(HostPool, CannotBecomeADevicesPool) {
  EXPECT_EQ(cuDeviceSetMemPool(device, pool), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(current_pool(), default_pool());
}

TEST_P(HostPool, BlockIsHostMemoryOfThePoolAndNotClassicPinnedMemory) {
  const CUdeviceptr block = filled_block(5000, 1, pool);
  EXPECT_EQ(pointer_attribute(block, CU_POINTER_ATTRIBUTE_MEMORY_TYPE), CU_MEMORYTYPE_HOST);
  EXPECT_EQ(pointer_attribute(block, CU_POINTER_ATTRIBUTE_CONTEXT), 0U);
  EXPECT_EQ(pool_of(block + 4999), pool);
  EXPECT_EQ(cuMemFreeHost(as_pointer(block)), CUDA_ERROR_INVALID_VALUE);
  EXPECT_OK(cuMemFree(block));
}

TEST_P(HostPool, AllocationInACaptureIsRefusedAndLeavesItIntact) {
  const DeviceBuffer target(kib);
  EXPECT_OK(capture_and_run(stream, CU_STREAM_CAPTURE_MODE_GLOBAL, [&] {
    CUdeviceptr block = 0;
    EXPECT_EQ(cuMemAllocFromPoolAsync(&block, kib, pool, stream), CUDA_ERROR_NOT_SUPPORTED);
    fill(target.address, kib, 3, stream);
  }));
  EXPECT_TRUE(holds(target.address, kib, 3, stream));
}

TEST_P(HostPool, AnotherStreamsWriteToTheNextBlockDoesNotChangeAQueuedCopy) {
  EXPECT_OK(set_pool_access(pool, device_location(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
  const DeviceBuffer target(mib);
  const DeviceBuffer other_bytes(mib);
  fill(other_bytes.address, mib, 2, stream);
  const CUdeviceptr source = filled_block(mib, 1, pool);
  const auto gate = hold(stream);
  EXPECT_OK(cuMemcpyHtoDAsync(target.address, as_pointer(source), mib, stream));
  EXPECT_OK(cuMemFreeAsync(source, stream));
  const CUdeviceptr next = allocate(mib, pool, other_stream);
  EXPECT_OK(cuMemcpyDtoHAsync(as_pointer(next), other_bytes.address, mib, other_stream));
  let_run(other_stream);
  gate->open();
  EXPECT_TRUE(holds(target.address, mib, 1, stream));
  EXPECT_OK(cuMemFreeAsync(next, other_stream));
}

#if CUDA_VERSION >= 13000
TEST_P(HostPool, DefaultPoolIsCurrentUnlessAnotherIsSet) {
  constexpr CUmemAllocationType pinned = CU_MEM_ALLOCATION_TYPE_PINNED;
  const auto current = [&] {
    CUmemoryPool found = nullptr;
    EXPECT_OK(cuMemGetMemPool(&found, &location, pinned));
    return found;
  };
  CUmemoryPool by_default = nullptr;
  ASSERT_EQ(cuMemGetDefaultMemPool(&by_default, &location, pinned), CUDA_SUCCESS);
  EXPECT_NE(by_default, default_pool());
  EXPECT_EQ(current(), by_default);
  expect_round_trip(by_default);

  EXPECT_OK(cuMemSetMemPool(&location, pinned, pool));
  EXPECT_EQ(current(), pool);
  EXPECT_OK(cuMemSetMemPool(&location, pinned, by_default));
  EXPECT_EQ(current(), by_default);
}
#endif

using HostLocation = DriverTest;

TEST_F(HostLocation, GenericOneIgnoresItsId) {
  EXPECT_OK(cuMemPoolDestroy(create_host_pool({CU_MEM_LOCATION_TYPE_HOST, 77})));
}

TEST_F(HostLocation, MissingNumaNodeIsInvalid) {
  const CUmemPoolProps properties = host_pool_properties({CU_MEM_LOCATION_TYPE_HOST_NUMA, 77});
  CUmemoryPool pool = nullptr;
  EXPECT_EQ(cuMemPoolCreate(&pool, &properties), CUDA_ERROR_INVALID_VALUE);
}

using DriversHostPool = HostPool;
INSTANTIATE_AT_EACH_LOCATION(DriversHostPool);

TEST_P(DriversHostPool, BlockHasNoRange) {
  const CUdeviceptr block = filled_block(5000, 1, pool);
  EXPECT_EQ(pointer_attribute(block, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR), 0U);
  CUdeviceptr base = 0;
  std::size_t size = 0;
  EXPECT_EQ(cuMemGetAddressRange(&base, &size, block), CUDA_ERROR_NOT_FOUND);
  EXPECT_OK(cuMemFreeAsync(block, stream));
}

using OwnHostPool = HostPool;
INSTANTIATE_AT_EACH_LOCATION(OwnHostPool);

TEST_P(OwnHostPool, CpuOverwritingTheNextBlockAtOnceDoesNotChangeAQueuedCopy) {
  const DeviceBuffer target(large_block);
  for (const std::size_t size : {small_block, large_block}) {
    const auto gate = hold(stream);
    const CUdeviceptr source = allocate(size, pool, stream);
    write_on_cpu(as_pointer(source), size, 1);
    EXPECT_OK(cuMemcpyHtoDAsync(target.address, as_pointer(source), size, stream));
    EXPECT_OK(cuMemFreeAsync(source, stream));
    const CUdeviceptr next = allocate(size, pool, stream);
    write_on_cpu(as_pointer(next), size, 2);
    gate->open();
    EXPECT_TRUE(holds(target.address, size, 1, stream));
    EXPECT_OK(cuMemFreeAsync(next, stream));
  }
}

TEST_P(OwnHostPool, CompletedFreesAreReusedWithoutGrowth) {
  for (int round = 0; round < 10; ++round) {
    EXPECT_OK(cuMemFreeAsync(allocate(20 * mib, pool, stream), stream));
    EXPECT_OK(cuEventSynchronize(record(stream)));
  }
  EXPECT_EQ(attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH), 32 * mib);
}

}  // namespace
}  // namespace contract
