// The part of virtual memory management that poolshim can supply.
#include "contract/vmm.hpp"

#include "contract/host_memory.hpp"

namespace contract {
namespace {

class Vmm : public DriverTest {
 protected:
  void expect_usable(const Mapping& mapping, unsigned char value) {
    fill(mapping.address, mapping.bytes, value, stream);
    EXPECT_TRUE(holds(mapping.address, mapping.bytes, value, stream));
  }

  template <class Value>
  static Value ask(CUpointer_attribute attribute, CUdeviceptr address) {
    Value value{};
    EXPECT_OK(cuPointerGetAttribute(&value, attribute, address)) << attribute;
    return value;
  }

  static unsigned long long access_to(CUdeviceptr address) {
    unsigned long long flags = ~0ULL;
    const CUmemLocation location = device_location();
    EXPECT_OK(cuMemGetAccess(&flags, &location, address));
    return flags;
  }
};

TEST_F(Vmm, HandlesAndReservationsPairUpInAnyOrder) {
  const Handle first = create_handle(granule);
  const CUdeviceptr one = reserve_addresses(granule);
  const CUdeviceptr two = reserve_addresses(granule);
  const Mapping mapped = Mapping{first, two, granule}.map();
  expect_usable(mapped, 1);
  const Mapping other = Mapping{create_handle(granule), one, granule}.map();
  expect_usable(other, 2);
  EXPECT_TRUE(holds(two, granule, 1, stream));
  mapped.end();
  EXPECT_TRUE(holds(one, granule, 2, stream));
  other.end();
}

TEST_F(Vmm, ReservationHasTheAlignmentThatWasAskedFor) {
  for (const std::size_t alignment : {std::size_t{0}, granule, 64 * mib}) {
    const Handle handle = create_handle(3 * granule);
    const Mapping mapping =
        Mapping{handle, reserve_addresses(3 * granule, alignment), 3 * granule}.map();
    EXPECT_EQ(mapping.address % std::max(alignment, granule), 0U);
    expect_usable(mapping, 3);
    mapping.end();
  }
}

TEST_F(Vmm, MappingOutlivesItsHandleAndGivesItBack) {
  Mapping mapping = Mapping::make(granule);
  const Handle original = mapping.handle;
  EXPECT_OK(cuMemRelease(original));
  expect_usable(mapping, 4);
  EXPECT_OK(cuMemRetainAllocationHandle(&mapping.handle, as_pointer(mapping.address + 100)));
  CUmemAllocationProp properties{};
  EXPECT_OK(cuMemGetAllocationPropertiesFromHandle(&properties, mapping.handle));
  EXPECT_EQ(properties.location.type, CU_MEM_LOCATION_TYPE_DEVICE);
  mapping.end();
}

TEST_F(Vmm, AccessStartsAsNoneAndReadsBackAsSet) {
  const Mapping mapping{create_handle(granule), reserve_addresses(granule), granule};
  EXPECT_OK(cuMemMap(mapping.address, granule, 0, mapping.handle, 0));
  EXPECT_EQ(access_to(mapping.address), CU_MEM_ACCESS_FLAGS_PROT_NONE);
  EXPECT_OK(allow_access(mapping.address, granule, 0, CU_MEM_ACCESS_FLAGS_PROT_READ));
  EXPECT_EQ(access_to(mapping.address), CU_MEM_ACCESS_FLAGS_PROT_READ);
  mapping.end();
}

TEST_F(Vmm, QueriesDescribeAMappingAndForgetIt) {
  const Mapping mapping = Mapping::make(2 * granule);
  const CUdeviceptr inside = mapping.address + granule;
  EXPECT_EQ(ask<CUcontext>(CU_POINTER_ATTRIBUTE_CONTEXT, inside), nullptr);
  EXPECT_EQ(ask<unsigned>(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, inside), CU_MEMORYTYPE_DEVICE);
  EXPECT_EQ(ask<CUdeviceptr>(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, inside), mapping.address);
  EXPECT_EQ(ask<std::size_t>(CU_POINTER_ATTRIBUTE_MAPPING_SIZE, inside), mapping.bytes);
  EXPECT_EQ(ask<unsigned>(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, inside), 0U);
  CUipcMemHandle exported{};
  EXPECT_EQ(cuIpcGetMemHandle(&exported, mapping.address), CUDA_ERROR_INVALID_VALUE);

  EXPECT_OK(cuMemUnmap(mapping.address, mapping.bytes));
  unsigned type = 0;
  EXPECT_EQ(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, inside),
            CUDA_ERROR_INVALID_VALUE);
  mapping.map().end();
}

TEST_F(Vmm, MappingAnswersTheQueriesForHostMemoryOnceItIsAccessible) {
  const Mapping mapping{create_handle(granule), reserve_addresses(granule), granule};
  EXPECT_OK(cuMemMap(mapping.address, granule, 0, mapping.handle, 0));
  unsigned flags = 0;
  CUdeviceptr on_device = 0;
  EXPECT_EQ(cuMemHostGetFlags(&flags, as_pointer(mapping.address)), CUDA_ERROR_INVALID_VALUE);
  EXPECT_OK(allow_access(mapping.address, granule));
  EXPECT_OK(cuMemHostGetFlags(&flags, as_pointer(mapping.address)));
  EXPECT_EQ(flags, unsigned{CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP});
  EXPECT_OK(cuMemHostGetDevicePointer(&on_device, as_pointer(mapping.address + 5), 0));
  EXPECT_EQ(on_device, mapping.address);
  mapping.end();
}

TEST_F(Vmm, QueryForTokensSetsAnAttributeThatMakesNothingWait) {
  const Mapping mapping = Mapping::make(granule);
  CUDA_POINTER_ATTRIBUTE_P2P_TOKENS tokens{};
  EXPECT_OK(cuPointerGetAttribute(&tokens, CU_POINTER_ATTRIBUTE_P2P_TOKENS, mapping.address));
  EXPECT_EQ(ask<unsigned>(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, mapping.address), 1U);
  {
    const auto gate = hold(nullptr);
    EXPECT_OK(cuMemsetD8(mapping.address, 1, kib));
  }
  EXPECT_OK(cuCtxSynchronize());
  EXPECT_OK(cuMemUnmap(mapping.address, granule));
  EXPECT_EQ(ask<unsigned>(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, mapping.map().address), 0U);
  mapping.end();
}

TEST_F(Vmm, NoCallWaitsForTheDevice) {
  const auto gate = hold(stream);
  Mapping::make(granule).end();
  Mapping::make(2 * granule).end();
}

TEST_F(Vmm, MemoryRunsOutAtTheCreationInEitherOrder) {
  const std::size_t bytes = share_of_card(60) / granule * granule;
  const Mapping first = Mapping::make(bytes);
  const CUmemAllocationProp properties = memory_on(0);
  Handle handle = 0;
  EXPECT_EQ(cuMemCreate(&handle, bytes, &properties, 0), CUDA_ERROR_OUT_OF_MEMORY);
  const CUdeviceptr address = reserve_addresses(bytes);
  EXPECT_EQ(cuMemCreate(&handle, bytes, &properties, 0), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_OK(cuMemAddressFree(address, bytes));
  first.end();
  const CUdeviceptr again = reserve_addresses(bytes);
  Mapping{create_handle(bytes), again, bytes}.map().end();
}

TEST_F(Vmm, BadSizesAndRangesAreInvalid) {
  constexpr CUresult invalid = CUDA_ERROR_INVALID_VALUE;
  const CUmemAllocationProp properties = memory_on(0);
  Handle handle = 0;
  CUdeviceptr address = 0;
  EXPECT_EQ(cuMemCreate(&handle, 0, &properties, 0), invalid);
  EXPECT_EQ(cuMemCreate(&handle, granule + 4 * kib, &properties, 0), invalid);
  EXPECT_EQ(cuMemAddressReserve(&address, granule, 3 * granule, 0, 0), invalid);
  const Mapping mapping = Mapping::make(granule);
  EXPECT_EQ(cuMemAddressFree(mapping.address, granule), invalid);
  EXPECT_EQ(cuMemAddressFree(mapping.address, 2 * granule), invalid);
  mapping.end();
}

}  // namespace
}  // namespace contract
