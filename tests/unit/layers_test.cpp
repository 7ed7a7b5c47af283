// The emulation and tracing layers, over a table of stubs.
#include <set>

#include "driver/sizes.hpp"
#include "emulate/emulate.hpp"
#include "emulate/program_calls.hpp"
#include "logged_process.hpp"
#include "trace/trace.hpp"

namespace poolshim {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

int driver_calls = 0;

// Calls `visit(name, slot)` for every slot.
void for_each_slot(Driver& table, auto visit) {
#define POOLSHIM_CALLED(slot, name, ...) visit(#name, table.slot);
#define POOLSHIM_HOOKED POOLSHIM_CALLED
#include "driver/entry_points.def"
}

Driver succeeding_driver() {
  Driver table;
  for_each_slot(table, [](const char* /*name*/, auto& slot) {
    slot = [](auto...) {
      ++driver_calls;
      return CUDA_SUCCESS;
    };
  });
  return table;
}

template <typename... Arguments>
CUresult call_with_zeros(CUresult (*function)(Arguments...)) {
  return function(Arguments{}...);
}

std::set<std::string> filled_slots(Driver table) {
  std::set<std::string> names;
  for_each_slot(table, [&](const char* name, auto slot) {
    if (slot != nullptr) names.insert(name);
  });
  return names;
}

Driver imitating(const std::string& profile, const Driver& real = succeeding_driver()) {
  return emulate::imitate(real, parse({("POOLSHIM_EMULATE=" + profile).c_str()}).options);
}

std::set<std::string> refused_calls(Driver table) {
  std::set<std::string> names;
  for_each_slot(table, [&](const char* name, auto slot) {
    if (call_with_zeros(slot) == CUDA_ERROR_NOT_SUPPORTED) names.insert(name);
  });
  return names;
}

std::set<std::string> calls_matching(const std::string& pattern) {
  std::set<std::string> names = filled_slots(succeeding_driver());
  const testing::Matcher<const std::string&> matcher = testing::ContainsRegex(pattern);
  std::erase_if(names, [&](const std::string& name) { return !matcher.Matches(name); });
  return names;
}

Driver capable_driver() {
  Driver table = succeeding_driver();
  table.device_get_attribute = [](int* value, CUdevice_attribute, CUdevice device) {
    if (value == nullptr) return CUDA_ERROR_INVALID_VALUE;
    if (device != 0) return CUDA_ERROR_INVALID_DEVICE;
    *value = 1;
    return CUDA_SUCCESS;
  };
  return table;
}

std::vector<int> masked_attributes(const Driver& table) {
  std::vector<int> masked;
  for (int attribute = 1; attribute < 150; ++attribute) {
    int value = -1;
    table.device_get_attribute(&value, static_cast<CUdevice_attribute>(attribute), 0);
    if (value == 0) masked.push_back(attribute);
  }
  return masked;
}

using Emulate = LoggedProcess;
using Trace = LoggedProcess;

constexpr const char* pool_calls = "MemPool|Mem(Alloc|Free).*(Async|Node)|Device.*GraphMem";

TEST_F(Emulate, NoProfileChangesNothing) {
  EXPECT_THAT(refused_calls(imitating("", capable_driver())), IsEmpty());
  EXPECT_THAT(masked_attributes(imitating("", capable_driver())), IsEmpty());
}

TEST_F(Emulate, MaxwellLosesPoolsAndConcurrentManagedAccess) {
  const Driver table = imitating("maxwell", capable_driver());
  EXPECT_EQ(refused_calls(table), calls_matching(pool_calls));
  EXPECT_THAT(masked_attributes(table), ElementsAre(88, 89, 100, 101, 115, 119, 142, 144));
}

TEST_F(Emulate, VgpuLosesVmmAndManagedMemoryToo) {
  const Driver table = imitating("vgpu", capable_driver());
  const std::string vmm_calls =
      "|Allocation(Gran|Handle)|cuMem(AllocManaged|Address|Create|Release|Map|Unmap|SetAccess)";
  EXPECT_EQ(refused_calls(table), calls_matching(pool_calls + vmm_calls));
  EXPECT_THAT(masked_attributes(table),
              testing::IsSupersetOf({83, 102, 103, 110, 115, 119, 128, 145}));
}

TEST_F(Emulate, MaskedAttributeKeepsTheDriversErrors) {
  const Driver table = imitating("vgpu", capable_driver());
  int value = 7;
  EXPECT_EQ(table.device_get_attribute(&value, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 9),
            CUDA_ERROR_INVALID_DEVICE);
  EXPECT_EQ(value, 7);
}

#if CUDA_VERSION >= 12030
TEST_F(Emulate, GenericGraphNodeIsRefusedOnlyForMemory) {
  const Driver table = imitating("maxwell");
  for (const auto type :
       {CU_GRAPH_NODE_TYPE_MEM_ALLOC, CU_GRAPH_NODE_TYPE_MEM_FREE, CU_GRAPH_NODE_TYPE_KERNEL}) {
    CUgraphNodeParams node{};
    node.type = type;
    const CUresult expected =
        type == CU_GRAPH_NODE_TYPE_KERNEL ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
    EXPECT_EQ(table.graph_add_node(nullptr, nullptr, nullptr, 0, &node), expected);
    EXPECT_EQ(table.graph_add_node_v2(nullptr, nullptr, nullptr, nullptr, 0, &node), expected);
  }
}
#endif

TEST_F(Emulate, RefusalWarnsWithTheCallAndTheProfile) {
  const auto lines = run({}, [] {
    call_with_zeros(imitating("vgpu").mem_alloc_async);
    call_with_zeros(imitating("vgpu").mem_get_allocation_granularity);
  });
  EXPECT_THAT(lines, ElementsAre(AllOf(HasSubstr("cuMemAllocAsync: "), HasSubstr("vgpu")),
                                 AllOf(HasSubstr("cuMemGetAllocationGranularity: "),
                                       HasSubstr("no virtual memory management"))));
}

TEST_F(Emulate, Cuda11LacksThePoolEntryPointsAndWhatGraphMemoryIsBuiltFrom) {
  std::set<std::string> missing = filled_slots(succeeding_driver());
  for (const std::string& name : filled_slots(imitating("cuda-11.0"))) missing.erase(name);
  EXPECT_EQ(missing, calls_matching(pool_calls + std::string("|CaptureInfo|UserObjectCreate")));
}

TEST_F(Emulate, VersionIsLoweredForTheSubstitutesOnlyAndNeverRaised) {
  static int real_version = 13000;
  Driver real;
  real.driver_get_version = [](int* version) {
    *version = real_version;
    return CUDA_SUCCESS;
  };
  const Driver table = imitating("cuda-12.2", real);
  int version = 0;
  table.driver_get_version(&version);
  EXPECT_EQ(version, 12020);
  emulate::call_for_program<&Driver::driver_get_version>(table, &version);
  EXPECT_EQ(version, 13000);
  real_version = 12000;
  table.driver_get_version(&version);
  EXPECT_EQ(version, 12000);
}

TEST_F(Emulate, Wsl2PinsUpTo500MiBRegisteredMemoryIncluded) {
  run({}, [] {
    constexpr std::size_t mib = std::size_t{1} << 20;
    const Driver table = imitating("wsl2");
    std::array<char, 2> buffers{};
    EXPECT_EQ(table.mem_host_register(&buffers[0], 500 * mib, 0), CUDA_SUCCESS);
    EXPECT_EQ(table.mem_host_register(&buffers[1], 1, 0), CUDA_ERROR_OUT_OF_MEMORY);
    EXPECT_EQ(table.mem_host_unregister(&buffers[0]), CUDA_SUCCESS);
    EXPECT_EQ(table.mem_host_register(&buffers[1], 1, 0), CUDA_SUCCESS);
  });
}

TEST_F(Emulate, OnlyTheLastDetachGivesAContextsMemoryBack) {
  run({}, [] {
    static int uses = 2;
    Driver real = succeeding_driver();
    real.ctx_detach = [](CUcontext) { return --uses, CUDA_SUCCESS; };
    real.ctx_get_current = [](CUcontext* context) {
      *context = uses > 0 ? reinterpret_cast<CUcontext>(&uses) : nullptr;
      return CUDA_SUCCESS;
    };
    const Driver table = imitating("pinned=1K", real);
    std::array<char, 2> buffers{};
    EXPECT_EQ(table.mem_host_register(&buffers[0], 1024, 0), CUDA_SUCCESS);
    for (const CUresult expected : {CUDA_ERROR_OUT_OF_MEMORY, CUDA_SUCCESS}) {
      table.ctx_detach(reinterpret_cast<CUcontext>(&uses));
      EXPECT_EQ(table.mem_host_register(&buffers[1], 1024, 0), expected);
    }
  });
}

TEST_F(Emulate, ArraySizeFollowsFormatLevelsAndLayers) {
  CUDA_ARRAY3D_DESCRIPTOR shape{4, 4, 4, CU_AD_FORMAT_HALF, 2, 0};
  EXPECT_EQ(array_bytes(shape, 1), 64U * 4);
  EXPECT_EQ(array_bytes(shape, 99), (64U + 8 + 1) * 4);
  shape.Flags = CUDA_ARRAY3D_LAYERED;
  EXPECT_EQ(array_bytes(shape, 99), (64U + 16 + 4) * 4);
  shape.Width = shape.Height = SIZE_MAX / 2;
  EXPECT_EQ(array_bytes(shape, 2), SIZE_MAX);
  shape.Flags = CUDA_ARRAY3D_SPARSE;
  EXPECT_EQ(array_bytes(shape, 1), 0U);
}

TEST(Layers, NullSlotsStayNull) {
  EXPECT_THAT(filled_slots(imitating("jetson,memory=1G,pinned=1G", Driver{})), IsEmpty());
  EXPECT_THAT(filled_slots(imitating("vgpu", Driver{})), IsEmpty());
  EXPECT_THAT(filled_slots(trace::log_calls(Driver{})), IsEmpty());
}

TEST(Layers, BuildingMakesNoDriverCall) {
  driver_calls = 0;
  trace::log_calls(imitating("vgpu,memory=50%,pinned=1G"));
  EXPECT_EQ(driver_calls, 0);
}

TEST_F(Trace, EventsDescribeArgumentsAndResults) {
  Driver below = succeeding_driver();
  below.ctx_get_device = [](CUdevice* device) {
    *device = 3;
    return CUDA_SUCCESS;
  };
  below.mem_alloc_async = [](CUdeviceptr* pointer, std::size_t bytes, CUstream) {
    *pointer = 0xa00;
    return bytes < 100 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
  };
  below.mem_alloc_pitch = [](CUdeviceptr* pointer, std::size_t* pitch, auto...) {
    *pointer = 0xb00;
    *pitch = 512;
    return CUDA_SUCCESS;
  };
  const auto lines = run({"POOLSHIM_LOG_LEVEL=call"}, [&] {
    const Driver table = trace::log_calls(below);
    CUdeviceptr pointer = 0;
    std::size_t pitch = 0;
    EXPECT_EQ(table.mem_alloc_async(&pointer, 64, CU_STREAM_PER_THREAD), CUDA_SUCCESS);
    EXPECT_EQ(table.mem_free_async(pointer, nullptr), CUDA_SUCCESS);
    EXPECT_EQ(table.mem_alloc_async(&pointer, 100, nullptr), CUDA_ERROR_OUT_OF_MEMORY);
    table.mem_alloc_pitch(&pointer, &pitch, 10, 2, 4);
    table.device_get_default_mem_pool(nullptr, 1);
  });
  EXPECT_THAT(
      lines,
      ElementsAre(HasSubstr("cuMemAllocAsync -> 0: bytes=64 pointer=0xa00 stream=0x2 device=3"),
                  HasSubstr("cuMemFreeAsync -> 0: pointer=0xa00 stream=0x0 device=3"),
                  HasSubstr("cuMemAllocAsync -> 2: bytes=100 stream=0x0 device=3"),
                  HasSubstr("cuMemAllocPitch -> 0: bytes=1024 pointer=0xb00"),
                  HasSubstr("cuDeviceGetDefaultMemPool -> 0: device=1"),
                  HasSubstr("ns in 4 allocations and frees, 0 ns in 0 copies"),
                  HasSubstr("summary")));
}

TEST_F(Trace, EveryAllocationPoolAndSynchronisationCallIsLogged) {
  const auto lines = run({"POOLSHIM_LOG_LEVEL=call"}, [] {
    Driver table = trace::log_calls(succeeding_driver());
    for_each_slot(table, [](const char*, auto slot) { call_with_zeros(slot); });
  });
  for (const std::string& name :
       calls_matching("^cuMem(Alloc|Free|HostAlloc)|MemPool|Synchronize")) {
    EXPECT_THAT(lines, testing::Contains(StartsWith("poolshim: " + name + " -> 0")));
  }
}

}  // namespace
}  // namespace poolshim
