// Proves that the checker reports what it must, and nothing else. Runs on `modern,maxwell:1G,vgpu`.
#include "sim.hpp"

#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <random>
#include <thread>

#define OK(call) ASSERT_EQ(call, CUDA_SUCCESS)

namespace {

constexpr std::size_t mebibyte = 1 << 20;
constexpr std::size_t chunk = 2 * mebibyte;

// The kinds of the violations so far, as in "race access".
std::string kinds() {
  std::string all;
  for (const std::string& text : sim::take_violations()) {
    all += (all.empty() ? "" : " ") + text.substr(0, text.find(':'));
  }
  return all;
}

class Sim : public testing::Test {
 protected:
  void SetUp() override {
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context_, 0));
    OK(cuCtxSetCurrent(context_));
    OK(cuStreamCreate(&first_, CU_STREAM_NON_BLOCKING));
    OK(cuStreamCreate(&second_, CU_STREAM_NON_BLOCKING));
    OK(cuEventCreate(&event_, 0));
    OK(cuMemAlloc(&memory_, chunk));
    OK(cuMemAllocHost(&pinned_, sizeof *word_));
    word_ = static_cast<std::uint32_t*>(pinned_);
    *word_ = 0;
  }

  void TearDown() override {
    sim::clear_failures();
    *word_ = 1;
    OK(cuDevicePrimaryCtxRelease(0));
    EXPECT_EQ(kinds(), "");
    const SimUsage usage = sim::usage();
    EXPECT_EQ(usage.device_bytes + usage.pinned_bytes + usage.events + usage.address_ranges, 0U);
  }

  CUdeviceptr word_address() const { return reinterpret_cast<CUdeviceptr>(word_); }
  void hold(CUstream stream) { OK(cuStreamWaitValue32(stream, word_address(), 1, 0)); }
  void write(CUstream stream) { OK(sim::touch(stream, memory_, 64)); }

  void order(CUstream earlier, CUstream later) {
    OK(cuEventRecord(event_, earlier));
    OK(cuStreamWaitEvent(later, event_, 0));
  }

  void begin_capture() { OK(cuStreamBeginCapture(first_, CU_STREAM_CAPTURE_MODE_GLOBAL)); }

  void end_capture(CUgraphExec& executable) {
    CUgraph graph = nullptr;
    OK(cuStreamEndCapture(first_, &graph));
    OK(cuGraphInstantiate(&executable, graph, 0));
    OK(cuGraphDestroy(graph));
  }

  static void map_chunk(CUdeviceptr address) {
    CUmemAllocationProp prop{};
    prop.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    prop.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
    const CUmemAccessDesc access{prop.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle = 0;
    OK(cuMemCreate(&handle, chunk, &prop, 0));
    OK(cuMemMap(address, chunk, 0, handle, 0));
    OK(cuMemRelease(handle));
    OK(cuMemSetAccess(address, chunk, &access, 1));
  }

  CUcontext context_ = nullptr;
  CUstream first_ = nullptr;
  CUstream second_ = nullptr;
  CUevent event_ = nullptr;
  CUdeviceptr memory_ = 0;
  void* pinned_ = nullptr;
  volatile std::uint32_t* word_ = nullptr;
};

TEST_F(Sim, UnorderedWritesRaceEvenIfTheFirstHasRun) {
  write(first_);
  ASSERT_FALSE(sim::is_held_back(first_));
  write(second_);
  EXPECT_EQ(kinds(), "race");
}

TEST_F(Sim, OnlyOverlapsWithAWriteRace) {
  OK(sim::touch(first_, memory_, 100, false));
  OK(sim::touch(second_, memory_ + 50, 100, false));
  OK(sim::touch(second_, memory_ + 100, 100));
  EXPECT_EQ(kinds(), "");
  OK(sim::touch(second_, memory_ + 99, 1));
  EXPECT_EQ(kinds(), "race");
  OK(sim::touch(first_, memory_ + 199, 10, false));
  EXPECT_EQ(kinds(), "race");
}

TEST_F(Sim, EventOrdersOnlyTheWorkBeforeIt) {
  write(first_);
  order(first_, second_);
  OK(sim::touch(first_, memory_ + 64, 64));
  write(second_);
  EXPECT_EQ(kinds(), "");
  OK(sim::touch(second_, memory_ + 64, 64));
  EXPECT_EQ(kinds(), "race");
}

TEST_F(Sim, SuccessfulQueryOrdersLaterWorkOfEveryThread) {
  write(first_);
  OK(cuEventRecord(event_, first_));
  while (cuEventQuery(event_) == CUDA_ERROR_NOT_READY) continue;
  std::thread([&] { write(second_); }).join();
  EXPECT_EQ(kinds(), "");
}

TEST_F(Sim, LegacyStreamOrdersOnlyBlockingStreams) {
  write(CU_STREAM_PER_THREAD);
  write(nullptr);
  write(CU_STREAM_PER_THREAD);
  EXPECT_EQ(kinds(), "");
  write(first_);
  EXPECT_EQ(kinds(), "race");
}

TEST_F(Sim, ReusedStreamHandleIsANewStream) {
  write(first_);
  OK(cuStreamDestroy(first_));
  CUstream reused = nullptr;
  OK(cuStreamCreate(&reused, CU_STREAM_NON_BLOCKING));
  ASSERT_EQ(reused, first_);
  write(reused);
  EXPECT_EQ(kinds(), "race");
}

TEST_F(Sim, HostWriteRacesWithAPendingCopy) {
  OK(cuMemcpyHtoDAsync(memory_, pinned_, 4, first_));
  sim::host_touch(pinned_, 4);
  EXPECT_EQ(kinds(), "race");
  OK(cuStreamSynchronize(first_));
  sim::host_touch(pinned_, 4);
}

TEST_F(Sim, FreedMemoryCannotBeUsed) {
  OK(cuMemFree(memory_));
  write(first_);
  EXPECT_EQ(cuMemsetD8(memory_, 0, 1), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(kinds(), "access access");
}

TEST_F(Sim, CopiesCrossChunksAndUnmapUnderPendingWorkIsReported) {
  CUdeviceptr range = 0;
  OK(cuMemAddressReserve(&range, 2 * chunk, 0, 0, 0));
  map_chunk(range);
  OK(sim::touch(first_, range + chunk - 4, 8));
  EXPECT_EQ(kinds(), "access");
  map_chunk(range + chunk);
  std::array<unsigned, 3> words{};
  OK(cuMemsetD32(range + chunk - 4, 0x01020304, 3));
  OK(cuMemcpyDtoH(words.data(), range + chunk - 4, sizeof words));
  EXPECT_EQ(words, (std::array{0x01020304U, 0x01020304U, 0x01020304U}));

  hold(first_);
  OK(cuMemsetD8Async(range, 1, 8, first_));
  OK(cuMemUnmap(range, 2 * chunk));
  EXPECT_EQ(kinds(), "release");
  OK(cuMemAddressFree(range, 2 * chunk));
}

TEST_F(Sim, AnotherContextNeedsPeerAccessAndItsOwnEvents) {
  CUcontext other = nullptr;
  OK(cuDevicePrimaryCtxRetain(&other, 1));
  OK(cuCtxPushCurrent(other));
  write(nullptr);
  EXPECT_EQ(cuEventRecord(event_, nullptr), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_EQ(kinds(), "access context");
  OK(cuCtxEnablePeerAccess(context_, 0));
  write(nullptr);
  CUdeviceptr block = 0;
  EXPECT_EQ(cuMemAllocAsync(&block, 1, nullptr), CUDA_ERROR_NOT_SUPPORTED);
  EXPECT_EQ(cuMemAlloc(&block, 1025 * mebibyte), CUDA_ERROR_OUT_OF_MEMORY);
  OK(cuCtxPopCurrent(nullptr));
  OK(cuDevicePrimaryCtxRelease(1));
}

TEST_F(Sim, DestroyedHandlesAreRefused) {
  OK(cuEventDestroy(event_));
  OK(cuStreamDestroy(first_));
  EXPECT_EQ(cuEventQuery(event_), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_EQ(cuStreamQuery(first_), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_EQ(cuCtxPushCurrent(reinterpret_cast<CUcontext>(this)), CUDA_ERROR_INVALID_CONTEXT);
  EXPECT_EQ(kinds(), "handle handle handle");
}

TEST_F(Sim, WaitHoldsBackDependentsUntilAnotherThreadWritesTheWord) {
  hold(first_);
  EXPECT_FALSE(sim::is_held_back(second_));
  order(first_, second_);
  EXPECT_TRUE(sim::is_held_back(second_));
  EXPECT_EQ(cuStreamQuery(second_), CUDA_ERROR_NOT_READY);
  const std::uint64_t frees = sim::call_count("cuMemFree");
  std::thread releaser([&] {
    while (sim::call_count("cuMemFree") == frees) std::this_thread::yield();
    *word_ = 1;
  });
  EXPECT_EQ(cuMemFree(memory_), CUDA_SUCCESS);
  EXPECT_FALSE(sim::is_held_back(second_));
  releaser.join();
}

TEST_F(Sim, HostFunctionMayBlockItsStream) {
  std::atomic<bool> go = false;
  const auto wait = [](void* flag) {
    while (!*static_cast<std::atomic<bool>*>(flag)) std::this_thread::yield();
  };
  OK(cuLaunchHostFunc(first_, wait, &go));
  EXPECT_EQ(cuStreamQuery(first_), CUDA_ERROR_NOT_READY);
  go = true;
  OK(cuStreamSynchronize(first_));
}

TEST_F(Sim, PoolBlockMustBeFreedAfterItsUses) {
  CUdeviceptr block = 0;
  CUdeviceptr next = 0;
  hold(first_);
  OK(cuMemAllocAsync(&block, 1, first_));
  OK(cuMemFreeAsync(block, first_));
  OK(cuMemAllocAsync(&next, 1, second_));
  EXPECT_NE(next, block);
  OK(cuMemFreeAsync(next, first_));
  EXPECT_EQ(kinds(), "release");
  *word_ = 1;
  OK(cuCtxSynchronize());
}

TEST_F(Sim, BranchesOfAGraphRaceAtLaunch) {
  CUgraphExec executable = nullptr;
  begin_capture();
  write(first_);
  order(first_, second_);
  write(first_);
  write(second_);
  order(second_, first_);
  end_capture(executable);
  EXPECT_EQ(kinds(), "");
  OK(cuGraphLaunch(executable, first_));
  EXPECT_EQ(kinds(), "race");
  write(first_);
  OK(cuGraphExecDestroy(executable));
}

TEST_F(Sim, GraphBlockExistsFromLaunchToFree) {
  CUgraphExec executable = nullptr;
  CUdeviceptr block = 0;
  begin_capture();
  OK(cuMemAllocAsync(&block, 8, first_));
  OK(cuMemsetD8Async(block, 7, 8, first_));
  end_capture(executable);
  OK(sim::touch(first_, block, 8));
  EXPECT_EQ(kinds(), "access");
  for (int round = 0; round < 2; ++round) {
    char byte = 0;
    OK(cuGraphLaunch(executable, first_));
    EXPECT_EQ(cuGraphLaunch(executable, first_), CUDA_ERROR_INVALID_VALUE);
    OK(cuMemcpyDtoHAsync(&byte, block, 1, first_));
    EXPECT_EQ(byte, 7);
    OK(cuMemFreeAsync(block, first_));
  }
  OK(cuGraphExecDestroy(executable));
  OK(cuDeviceGraphMemTrim(0));
}

TEST_F(Sim, UnsafeCallInvalidatesACaptureUnlessTheThreadIsRelaxed) {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  CUgraph graph = nullptr;
  begin_capture();
  OK(cuThreadExchangeStreamCaptureMode(&mode));
  EXPECT_EQ(cuEventQuery(event_), CUDA_SUCCESS);
  OK(cuThreadExchangeStreamCaptureMode(&mode));
  write(first_);
  EXPECT_EQ(cuEventQuery(event_), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_EQ(cuStreamEndCapture(first_, &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(Sim, UserObjectOutlivesAPendingLaunch) {
  std::thread::id destroyer;
  const auto destroy = [](void* id) {
    *static_cast<std::thread::id*>(id) = std::this_thread::get_id();
  };
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  CUuserObject object = nullptr;
  OK(cuGraphCreate(&graph, 0));
  OK(cuUserObjectCreate(&object, &destroyer, destroy, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
  OK(cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
  OK(cuGraphInstantiate(&executable, graph, 0));
  hold(first_);
  OK(cuGraphLaunch(executable, first_));
  OK(cuGraphDestroy(graph));
  OK(cuGraphExecDestroy(executable));
  sim::wait_for_destructors();
  EXPECT_EQ(destroyer, std::thread::id());
  *word_ = 1;
  OK(cuStreamSynchronize(first_));
  sim::wait_for_destructors();
  EXPECT_NE(destroyer, std::thread::id());
  EXPECT_NE(destroyer, std::this_thread::get_id());
}

TEST_F(Sim, InjectedFailuresAndStickyErrorsComeBack) {
  sim::fail_nth("cuStreamQuery", 2, CUDA_ERROR_UNKNOWN);
  EXPECT_EQ(cuStreamQuery(first_), CUDA_SUCCESS);
  EXPECT_EQ(cuStreamQuery(first_), CUDA_ERROR_UNKNOWN);
  EXPECT_EQ(cuStreamQuery(first_), CUDA_SUCCESS);
  sim::fail_init();
  EXPECT_EQ(cuInit(0), CUDA_ERROR_NO_DEVICE);
  hold(first_);
  sim::raise_sticky_error(context_);
  EXPECT_EQ(cuStreamSynchronize(first_), CUDA_ERROR_LAUNCH_FAILED);
  EXPECT_EQ(cuMemFree(memory_), CUDA_ERROR_LAUNCH_FAILED);
}

TEST_F(Sim, ViolationThatNobodyTakesFailsTheProcess) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT((write(first_), write(second_), std::exit(0)), testing::ExitedWithCode(70), "race");
}

void expect_export(const char* name, const std::string& symbol, int version,
                   const std::string& twin) {
  for (const bool per_thread : {false, true}) {
    const std::string exported = per_thread && twin != "none" ? symbol + "_" + twin : symbol;
    void* function = nullptr;
    OK(cuGetProcAddress(name, &function, version, per_thread ? 2 : 1, nullptr));
    EXPECT_NE(function, nullptr) << exported;
    EXPECT_EQ(function, sim::detail::find(exported.c_str())) << exported;
  }
}

TEST_F(Sim, EveryEntryPointOfTheShimIsExportedAndFound) {
#define POOLSHIM_HOOKED(slot, name, symbol, version, arity, twin) \
  expect_export(#name, #symbol, version, #twin);
#define POOLSHIM_CALLED(slot, name, symbol, version) \
  EXPECT_NE(sim::detail::find(#symbol), nullptr) << #symbol;
#include "driver/entry_points.def"
}

// Blocks pass between streams that come and go, always through an event. SIM_TEST_ROUNDS scales it.
TEST_F(Sim, LongOrderedWorkloadIsCleanAndEndsWithARealRace) {
  const char* scale = std::getenv("SIM_TEST_ROUNDS");
  const long rounds = scale ? std::strtol(scale, nullptr, 10) : 20000;
  std::array<CUstream, 8> streams{};
  std::array<CUevent, 256> last_use{};
  for (CUstream& stream : streams) OK(cuStreamCreate(&stream, CU_STREAM_DEFAULT));
  for (CUevent& event : last_use) OK(cuEventCreate(&event, 0));
  std::minstd_rand random(1);
  for (long round = 0; round < rounds; ++round) {
    CUstream& stream = streams[random() % streams.size()];
    const std::size_t block = random() % last_use.size();
    if (random() % 64 == 0) {
      OK(cuStreamDestroy(stream));
      OK(cuStreamCreate(&stream, CU_STREAM_DEFAULT));
    }
    if (random() % 2 || cuEventQuery(last_use[block]) != CUDA_SUCCESS) {
      OK(cuStreamWaitEvent(stream, last_use[block], 0));
    }
    OK(sim::touch(stream, memory_ + block * 512 + random() % 256, 256, random() % 2));
    OK(cuEventRecord(last_use[block], stream));
  }
  EXPECT_EQ(kinds(), "");
  OK(sim::touch(streams[0], memory_ + mebibyte, 1));
  OK(sim::touch(streams[1], memory_ + mebibyte, 1));
  EXPECT_EQ(kinds(), "race");
}

}  // namespace
