// The caches behind cuMemHostAlloc and cuMemAlloc, and host pools: what they keep, and the log.
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <deque>
#include <thread>

#include "contract/host_memory.hpp"
#include "scenarios/scenario.hpp"

namespace scenario {
namespace {

constexpr const char* fast_mode = "POOLSHIM_MODE=fast";
constexpr const char* deferred_free = "POOLSHIM_PINNED=deferred";
constexpr int host_ordinal = -1;

// Less the fixture's own small block.
std::size_t pinned_mebibytes() { return sim::usage().pinned_bytes / mib; }

// Frees them only once they have all been live together.
void pin_and_free_many(std::size_t count, std::size_t bytes) {
  std::vector<char*> blocks(count);
  for (char*& block : blocks) block = pin(bytes);
  for (char* block : blocks) EXPECT_OK(cuMemFreeHost(block));
}

// A context of the program's own on device 0. It does not stay current.
struct ExtraContext {
  ExtraContext() {
    handle = create_context();
    EXPECT_OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    EXPECT_OK(cuCtxPopCurrent(&handle));
  }

  void enter(const std::function<void()>& work) {
    EXPECT_OK(cuCtxPushCurrent(handle));
    work();
    EXPECT_OK(cuCtxPopCurrent(&handle));
  }

  CUcontext handle = nullptr;
  CUstream stream = nullptr;
};

using Pinning = Scenario;

TEST_F(Pinning, LoopPinsOnceAndTheSummaryCountsItsHits) {
  const Log log = run({}, [] {
    const auto before = sim::call_count("cuMemHostAlloc");
    for (int i = 0; i < 10; ++i) pin_and_free(2 * mib - i);
    EXPECT_EQ(sim::call_count("cuMemHostAlloc"), before + 1);
    EXPECT_EQ(sim::call_count("cuMemFreeHost"), 0U);
    pin(100);
  });
  EXPECT_TRUE(log.decided("pinned", "cache", "freed blocks are kept"));
  const Summary summary = log.summary("pinned");
  EXPECT_EQ(summary.hits, 9U);
  EXPECT_EQ(summary.calls, 12U);
  EXPECT_EQ(summary.peak_used / mib, 2U);
  EXPECT_EQ(summary.peak_reserved / mib, 2U);
  EXPECT_EQ(summary.live, 100U);
}

TEST_F(Pinning, NativeKeepsNothing) {
  for (const char* option : {"POOLSHIM_PINNED=native", "POOLSHIM_MODE=observe"}) {
    const Log log = run({option}, [] {
      pin_and_free(2 * mib);
      EXPECT_EQ(pinned_mebibytes(), 0U);
    });
    EXPECT_TRUE(log.decided("pinned", "native", "to the driver"));
  }
}

// The driver would round the sizes between these two groups further by itself.
TEST_F(Pinning, RoundingLosesAtMostAnEighthAndAlignmentLessThanAPage) {
  run({}, [] {
    pin(mib / 2);
    for (const std::size_t bytes : {32 * kib + 1, 100'000UL, 256 * kib + 1, 500'000UL, 16 * mib + 1,
                                    37 * mib, 128 * mib + 1}) {
      const std::size_t before = sim::usage().pinned_bytes;
      EXPECT_EQ(as_address(pin(bytes)) % page_size, 0U);
      EXPECT_LT(sim::usage().pinned_bytes - before, bytes + bytes / 8 + page_size) << bytes;
    }
  });
}

TEST_F(Pinning, IdleMemoryIsCappedAndTheOldestGoesFirst) {
  run({"POOLSHIM_PINNED_RETAIN=11M"}, [] {
    pin_and_free_many(10, 2 * mib);
    EXPECT_EQ(pinned_mebibytes(), 10U);
    char* const newest = pin_and_free(8 * mib);
    EXPECT_EQ(pinned_mebibytes(), 10U);
    pin_and_free(12 * mib);
    EXPECT_EQ(pinned_mebibytes(), 10U);
    EXPECT_EQ(pin(8 * mib), newest);
  });
}

TEST_F(Pinning, CapOfZeroLeavesNothingPinned) {
  run({"POOLSHIM_PINNED_RETAIN=0"}, [] {
    const std::size_t before = sim::usage().pinned_bytes;
    for (const std::size_t bytes : {1UL, 5000UL, 500 * kib, 3 * mib}) pin_and_free(bytes);
    EXPECT_EQ(sim::usage().pinned_bytes, before);
  });
}

TEST_F(Pinning, CacheAndHostPoolsShareTheCap) {
  run({fast_mode, "POOLSHIM_PINNED_RETAIN=40M"}, [&] {
    EXPECT_OK(cuMemFreeAsync(allocate(mib, create_host_pool(), stream), stream));
    EXPECT_OK(cuCtxSynchronize());
    pin_and_free_many(8, 4 * mib);
    EXPECT_EQ(pinned_mebibytes(), 40U);
  });
}

TEST_F(Pinning, BadArgumentsGetTheDriversErrorsAndSpareTheCache) {
  run({}, [] {
    pin_and_free(2 * mib);
    pin_and_free(8192);
    void* block = nullptr;
    EXPECT_EQ(cuMemHostAlloc(nullptr, 2 * mib, 0), CUDA_ERROR_INVALID_VALUE);
    for (const unsigned flags : {~0U, ~7U}) {
      EXPECT_EQ(cuMemHostAlloc(&block, 8192, flags), CUDA_ERROR_INVALID_VALUE);
    }
    EXPECT_OK(cuMemFreeHost(nullptr));
    EXPECT_EQ(cuMemFreeHost(&block), CUDA_ERROR_INVALID_VALUE);
    std::thread([&] {
      EXPECT_EQ(cuMemHostAlloc(&block, 2 * mib, 0), CUDA_ERROR_INVALID_CONTEXT);
    }).join();
    EXPECT_EQ(pinned_mebibytes(), 2U);
    EXPECT_EQ(cuMemHostAlloc(&block, SIZE_MAX, 0), CUDA_ERROR_OUT_OF_MEMORY);
  });
}

TEST_F(Pinning, StickyErrorComesBackFromBothCalls) {
  for (const char* option : {fast_mode, deferred_free}) {
    run({option}, [&] {
      char* const live = pin(kib);
      pin_and_free(kib);
      sim::raise_sticky_error(context);
      void* block = nullptr;
      EXPECT_EQ(cuMemHostAlloc(&block, kib, 0), CUDA_ERROR_LAUNCH_FAILED);
      EXPECT_EQ(cuMemFreeHost(live), CUDA_ERROR_LAUNCH_FAILED);
      reset_device();
    });
  }
}

TEST_F(Pinning, ResetEmptiesTheCaches) {
  for (const char* option : {"POOLSHIM_PINNED=cache", deferred_free}) {
    const Log log = run({fast_mode, option}, [&] {
      char* const live = pin(2 * mib);
      pin(16 * mib);
      pin_and_free(4 * mib);
      { const DeviceBuffer freed(4 * mib); }
      reset_device();
      EXPECT_EQ(cuMemFreeHost(live), CUDA_ERROR_INVALID_VALUE);
      const DeviceBuffer target(4 * mib);
      char* const block = pin(4 * mib);
      EXPECT_EQ(pinned_mebibytes(), 4U);
      EXPECT_OK(cuMemcpyHtoD(target.address, block, 4 * mib));
      EXPECT_OK(cuMemFreeHost(block));
    });
    EXPECT_EQ(log.summary("pinned").live, 0U);
    EXPECT_EQ(log.summary("pinned").hits, 0U);
    EXPECT_EQ(log.summary("malloc").hits, 0U);
  }
}

TEST_F(Pinning, FreeIsRealWhileThereAreSeveralContexts) {
  run({fast_mode}, [] {
    const ExtraContext extra;
    pin_and_free(2 * mib);
    { const DeviceBuffer freed(2 * mib); }
    EXPECT_EQ(pinned_mebibytes() + held_bytes(), 0U);

    EXPECT_OK(cuCtxDestroy(extra.handle));
    pin_and_free(2 * mib);
    EXPECT_EQ(pinned_mebibytes(), 2U);
  });
}

TEST_F(Pinning, IdleBlockIsNotGivenToAnotherContext) {
  run({}, [] {
    char* const idle = pin_and_free(2 * mib);
    ExtraContext extra;
    extra.enter([&] {
      char* const block = pin(2 * mib);
      EXPECT_NE(block, idle);
      EXPECT_EQ(pointer_attribute(as_address(block), CU_POINTER_ATTRIBUTE_CONTEXT),
                as_address(extra.handle));
    });
    EXPECT_OK(cuCtxDestroy(extra.handle));
    EXPECT_EQ(pin(2 * mib), idle);
  });
}

TEST_F(Pinning, ThreadsNeverGetABlockThatACopyStillReads) {
  for (const char* option : {"POOLSHIM_PINNED=cache", deferred_free}) {
    const Log log = run({fast_mode, option, "POOLSHIM_PINNED_RETAIN=64K"}, [&] {
      std::vector<std::jthread> threads;
      for (unsigned char value = 1; value <= 4; ++value) {
        threads.emplace_back([this, value, own = new_stream()] {
          EXPECT_OK(cuCtxSetCurrent(context));
          for (std::size_t round = 0; round < 50; ++round) {
            const std::size_t bytes = 3000 * (1 + round % 5);
            const DeviceBuffer target(bytes);
            char* const block = pin(bytes);
            write_on_cpu(block, bytes, value);
            EXPECT_OK(cuMemcpyHtoDAsync(target.address, block, bytes, own));
            EXPECT_OK(cuMemFreeHost(block));
            EXPECT_TRUE(holds(target.address, bytes, value, own));
          }
        });
      }
    });
    EXPECT_GT(log.summary("pinned").hits, 0U);
    EXPECT_EQ(log.summary("pinned").live + log.summary("malloc").live, 0U);
  }
}

TEST_F(Pinning, FastRegistersLargeBlocksItselfAndFallsBackIfThatFails) {
  run({fast_mode, "POOLSHIM_PINNED_RETAIN=0", "PRETEND_CPUS=4"}, [] {
    char* const block = pin(16 * mib);
    EXPECT_EQ(sim::call_count("cuMemHostRegister"), 1U);
    EXPECT_EQ(cuMemHostUnregister(block), CUDA_ERROR_INVALID_VALUE);
    EXPECT_OK(cuMemFreeHost(block));
    EXPECT_EQ(sim::call_count("cuMemHostUnregister"), 1U);

    sim::fail_nth("cuMemHostRegister", 1);
    pin(16 * mib);
    pin(16 * mib, CU_MEMHOSTALLOC_WRITECOMBINED);
    EXPECT_EQ(pinned_mebibytes(), 32U);
  });
}

TEST_F(Pinning, ForkedChildSharesALargeBlockAndGetsNothingFromTheCache) {
  const Log log = run({fast_mode}, [] {
    char* const block = pin(16 * mib);
    write_on_cpu(block, 1, 1);
    pin_and_free(kib);
    const pid_t child = fork();
    if (child == 0) {
      void* cached = nullptr;
      const bool is_right =
          block[0]++ == 1 && cuMemHostAlloc(&cached, kib, 0) == CUDA_ERROR_NOT_INITIALIZED;
      (under_sanitizer ? _exit : std::exit)(is_right ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    int status = -1;
    EXPECT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
    EXPECT_EQ(block[0], 2);
  });
  EXPECT_EQ(log.summary("pinned").live, 16 * mib);
}

class PinnedLimit : public Scenario {
 protected:
  static constexpr const char* wsl2 = "POOLSHIM_EMULATE=wsl2,pinned=41M";
};

TEST_F(PinnedLimit, IdleMemoryIsDroppedBeforeAnyWayOfPinningFails) {
  for (const char* option : {"POOLSHIM_PINNED=cache", deferred_free}) {
    const Log log = run({wsl2, fast_mode, option}, [&] {
      pin_and_free(24 * mib);
      pin_and_free(32 * mib);
      EXPECT_OK(cuMemFreeAsync(allocate(mib, create_host_pool(), stream), stream));
      pin_and_free(24 * mib);
      std::vector<char> pageable(24 * mib);
      EXPECT_OK(cuMemHostRegister(pageable.data(), pageable.size(), 0));
      EXPECT_OK(cuMemHostUnregister(pageable.data()));
    });
    EXPECT_TRUE(log.warnings.empty()) << log.text;
  }
}

TEST_F(PinnedLimit, RequestThatFitsOnlyUnroundedSucceeds) {
  run({wsl2}, [] { EXPECT_NE(pin(40 * mib + 1), nullptr); });
}

TEST_F(PinnedLimit, FailureThatRemainsGetsOneWarning) {
  const Log log = run({wsl2}, [] {
    pin_and_free(8 * mib);
    void* block = &block;
    for (std::size_t bytes = 42 * mib; bytes < 45 * mib; bytes += mib) {
      EXPECT_EQ(cuMemHostAlloc(&block, bytes, 0), CUDA_ERROR_OUT_OF_MEMORY);
    }
    EXPECT_EQ(block, nullptr);
    EXPECT_EQ(pinned_mebibytes(), 0U);
    std::vector<char> pageable(42 * mib);
    EXPECT_EQ(cuMemHostRegister(pageable.data(), pageable.size(), 0), CUDA_ERROR_OUT_OF_MEMORY);
  });
  EXPECT_TRUE(log.warned("cuMemHostAlloc", "cannot pin"));
  EXPECT_TRUE(log.warned("cuMemHostRegister", "cannot pin"));
}

using Deferring = Scenario;

TEST_F(Deferring, FreesPastTheCapReturnWhileAStreamWaitsAndGoBackAtASynchronisation) {
  const Log log = run({deferred_free, "POOLSHIM_PINNED_RETAIN=5M"}, [&] {
    const auto gate = hold(stream);
    for (int i = 0; i < 6; ++i) pin_and_free(2 * mib);
    EXPECT_EQ(pinned_mebibytes(), 12U);
    gate->open();
    EXPECT_OK(cuCtxSynchronize());
    EXPECT_EQ(pinned_mebibytes(), 4U);
  });
  EXPECT_TRUE(log.decided("pinned", "deferred", "POOLSHIM_PINNED"));
}

TEST_F(Deferring, ProgramThatNeverSynchronisesItsContextStaysNearTheCap) {
  run({deferred_free, "POOLSHIM_PINNED_RETAIN=5M"}, [] {
    for (std::size_t bytes = 2 * mib; bytes <= 16 * mib; bytes += 2 * mib) pin_and_free(bytes);
    EXPECT_LE(pinned_mebibytes(), 5U + 16U);
    EXPECT_LE(sim::usage().events, 4U);
  });
}

TEST_F(Deferring, BlockIsNotReusedWhileAnotherContextMayReadIt) {
  run({deferred_free}, [&] {
    ExtraContext extra;
    const DeviceBuffer target(2 * mib);
    char* const block = pin(2 * mib, CU_MEMHOSTALLOC_PORTABLE);
    const auto gate = hold(extra.stream);
    EXPECT_OK(cuMemcpyHtoDAsync(target.address, block, 2 * mib, extra.stream));
    EXPECT_OK(cuMemFreeHost(block));
    EXPECT_OK(cuCtxSynchronize());
    EXPECT_NE(pin(2 * mib, CU_MEMHOSTALLOC_PORTABLE), block);
    gate->open();
    EXPECT_OK(cuCtxDestroy(extra.handle));
    EXPECT_EQ(pin(2 * mib, CU_MEMHOSTALLOC_PORTABLE), block);
  });
}

TEST_F(Deferring, ResetLeavesNoEventInAnotherContext) {
  run({deferred_free}, [&] {
    const ExtraContext extra;
    pin_and_free(2 * mib);
    reset_device();
    EXPECT_EQ(sim::usage().events, 0U);
    EXPECT_OK(cuCtxDestroy(extra.handle));
  });
}

TEST_F(Deferring, OldDriverGetsTheCacheAndItsWait) {
  for (const char* old : {"SIM_DRIVER_VERSION=12020", "POOLSHIM_EMULATE=cuda-12.2"}) {
    const Log log = run({deferred_free, old}, [&] {
      char* const block = pin(2 * mib);
      const auto gate = hold(stream);
      EXPECT_TRUE(waits_for(*gate, [&] { EXPECT_OK(cuMemFreeHost(block)); }));
      EXPECT_EQ(pin(2 * mib), block);
    });
    EXPECT_TRUE(log.decided("pinned", "cache", "which this driver lacks"));
  }
}

using MallocCache = Scenario;

TEST_F(MallocCache, OnlyFastKeepsFreedBlocks) {
  const auto loop_asking = [](std::uint64_t times) {
    return [times] {
      for (int i = 0; i < 10; ++i) const DeviceBuffer block(4 * mib - i);
      EXPECT_EQ(sim::call_count("cuMemAlloc"), times);
    };
  };
  EXPECT_TRUE(run({}, loop_asking(10)).decided("malloc", "native", "to the driver"));
  const Log log = run({fast_mode}, loop_asking(1));
  EXPECT_TRUE(log.decided("malloc", "cache", "kept for reuse"));
  EXPECT_EQ(log.summary("malloc").calls, 10U);
  EXPECT_EQ(log.summary("malloc").hits, 9U);
}

TEST_F(MallocCache, IdleMemoryIsCappedCountsAsFreeAndYields) {
  run({fast_mode, "SIM_DEVICES=modern:128M"}, [&] {
    {
      std::deque<DeviceBuffer> blocks;
      while (blocks.size() < 8) blocks.emplace_back(8 * mib);
    }
    EXPECT_EQ(held_bytes(), 32 * mib);
    EXPECT_EQ(share_of_card(100), 128 * mib);
    { const DeviceBuffer nearly_all(120 * mib); }
    { const DeviceBuffer kept(16 * mib); }
    EXPECT_OK(cuMemFreeAsync(allocate(120 * mib, stream), stream));
  });
}

TEST_F(MallocCache, ExportedBlockIsReallyFreedSoItsHandleDies) {
  run({fast_mode}, [] {
    CUipcMemHandle handle{};
    {
      const DeviceBuffer exported(4 * mib);
      EXPECT_OK(cuIpcGetMemHandle(&handle, exported.address + 512));
    }
    EXPECT_EQ(held_bytes(), 0U);
    const DeviceBuffer next(4 * mib);
    CUdeviceptr opened = 0;
    EXPECT_EQ(cuIpcOpenMemHandle(&opened, handle, 0), CUDA_ERROR_INVALID_VALUE);
  });
}

TEST_F(MallocCache, AsyncFreeTakesTheBlockOutOfTheCacheWithoutWaiting) {
  for (const char* option : {"POOLSHIM_ASYNC=auto", "POOLSHIM_ASYNC=native", "SIM_DEVICES=vgpu"}) {
    const Log log = run({fast_mode, option}, [&] {
      CUdeviceptr block = 0;
      EXPECT_OK(cuMemAlloc(&block, 4 * mib));
      const auto gate = hold(stream);
      EXPECT_OK(sim::touch(stream, block, 4 * mib));
      EXPECT_OK(cuMemFreeAsync(block, stream));
      EXPECT_EQ(cuMemFree(block), CUDA_ERROR_INVALID_VALUE);
      gate->open();
      EXPECT_OK(cuCtxSynchronize());
      EXPECT_EQ(held_bytes(), 0U);
    });
    EXPECT_EQ(log.summary("malloc").live, 0U);
  }
}

class HostPools : public Scenario {
 protected:
  void copy_from_a_new_pool() {
    const DeviceBuffer target(mib);
    CUmemoryPool pool = create_host_pool();
    const CUdeviceptr block = allocate(mib, pool, stream);
    EXPECT_OK(cuStreamSynchronize(stream));
    write_on_cpu(as_pointer(block), mib, 8);
    EXPECT_OK(cuMemcpyHtoDAsync(target.address, as_pointer(block), mib, stream));
    EXPECT_OK(cuMemFreeAsync(block, stream));
    EXPECT_TRUE(holds(target.address, mib, 8, stream));
    EXPECT_OK(cuMemPoolDestroy(pool));
    EXPECT_OK(cuCtxSynchronize());
    EXPECT_EQ(pinned_mebibytes(), 0U);
  }
};

TEST_F(HostPools, AreOursWhereTheDriversAreMissingOrUnsafeAndInFast) {
  const std::vector<std::array<const char*, 2>> reasons{
      {"SIM_DRIVER_VERSION=12080", "older than CUDA 13"},
      {"POOLSHIM_EMULATE=cuda-12.2", "older than CUDA 13"},
      {"POOLSHIM_EMULATE=jetson", "no host memory pools"},
      {"SIM_DEVICES=modern,vgpu", "no host memory pools"},
      {fast_mode, "POOLSHIM_MODE=fast"},
  };
  for (const auto& [variable, reason] : reasons) {
    const Log log = run({variable}, [&] { copy_from_a_new_pool(); });
    EXPECT_TRUE(log.decided("host_pool", "pool", reason));
    EXPECT_EQ(log.summary("host_pool", host_ordinal).peak_used, mib);
    EXPECT_TRUE(log.warnings.empty()) << log.text;
  }
}

TEST_F(HostPools, AreTheDriversWhereThoseAreSafe) {
  EXPECT_TRUE(run({}, [&] { copy_from_a_new_pool(); }).decided("host_pool", "native", "safe"));
}

TEST_F(HostPools, FullPoolWaitsForAFreeToCompleteAndThenRunsOut) {
  run({fast_mode}, [&] {
    CUmemoryPool pool = create_host_pool(generic_host, 32 * mib);
    const CUdeviceptr first = allocate(20 * mib, pool, stream);
    const auto gate = hold(stream);
    EXPECT_OK(sim::touch(stream, first, 20 * mib));
    EXPECT_OK(cuMemFreeAsync(first, stream));
    CUdeviceptr next = 0;
    EXPECT_TRUE(waits_for(*gate, [&] { next = allocate(20 * mib, pool, stream); }));
    write_on_cpu(as_pointer(next), page_size, 1);
    EXPECT_EQ(cuMemAllocFromPoolAsync(&next, 20 * mib, pool, stream), CUDA_ERROR_OUT_OF_MEMORY);
  });
}

TEST_F(HostPools, BlockFreedInAnotherContextIsNotReusedEarly) {
  run({fast_mode}, [&] {
    ExtraContext extra;
    CUmemoryPool pool = create_host_pool();
    const CUdeviceptr block = allocate(20 * mib, pool, stream);
    const auto gate = hold(extra.stream);
    extra.enter([&] {
      EXPECT_OK(sim::touch(extra.stream, block, 20 * mib));
      EXPECT_OK(cuMemFreeAsync(block, extra.stream));
    });
    write_on_cpu(as_pointer(allocate(20 * mib, pool, stream)), page_size, 1);
    gate->open();
    EXPECT_OK(cuCtxDestroy(extra.handle));
    EXPECT_EQ(allocate(20 * mib, pool, stream), block);
  });
}

TEST_F(HostPools, PoolWorksAfterAResetThatKilledItsBlock) {
  const Log log = run({fast_mode}, [&] {
    CUmemoryPool pool = create_host_pool();
    const CUdeviceptr lost = allocate(mib, pool, stream);
    reset_device();
    const CUdeviceptr block = allocate(mib, pool, stream);
    EXPECT_OK(cuMemFreeAsync(lost, stream));
    fill(block, mib, 2, stream);
    EXPECT_TRUE(holds(block, mib, 2, stream));
    EXPECT_EQ(used(pool), mib);
  });
  EXPECT_TRUE(log.warned("cuDevicePrimaryCtxReset", "1 live block"));
}

}  // namespace
}  // namespace scenario
