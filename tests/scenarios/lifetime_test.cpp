// The ends of contexts, threads and processes.
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <thread>

#include "scenarios/scenario.hpp"

namespace scenario {
namespace {

// Frees its block when it is destroyed, and makes one more allocation. It may outlive GoogleTest,
// so it reports a failure by ending the process.
struct LateUser {
  void start() {
    EXPECT_OK(cuCtxGetCurrent(&context));
    block = allocate(small_block, CU_STREAM_PER_THREAD);
  }

  ~LateUser() {
    if (block == 0) return;
    CUdeviceptr another = 0;
    // The driver's own exit handler may have taken the thread's context.
    if (cuCtxSetCurrent(context) != CUDA_SUCCESS ||
        cuMemFreeAsync(block, CU_STREAM_PER_THREAD) != CUDA_SUCCESS ||
        cuMemAllocAsync(&another, 2 * mib, CU_STREAM_PER_THREAD) != CUDA_SUCCESS ||
        cuMemFreeAsync(another, CU_STREAM_PER_THREAD) != CUDA_SUCCESS ||
        cuStreamSynchronize(CU_STREAM_PER_THREAD) != CUDA_SUCCESS) {
      std::abort();
    }
  }

  CUcontext context = nullptr;
  CUdeviceptr block = 0;
};

// Each is made before the shim's own state, and so is destroyed after it.
LateUser static_user;
thread_local LateUser thread_user;

void expect_that_late_user_ran(const Log& log) {
  EXPECT_EQ(log.summary("async").peak_used, 2 * mib);
  EXPECT_EQ(log.summary("async").live, 0U);
}

using Ending = OnEachBacking;
INSTANTIATE_ON_EACH_BACKING(Ending);

TEST_P(Ending, StaticDestructorAllocatesAndFrees) {
  expect_that_late_user_ran(run({card()}, [] { static_user.start(); }));
}

TEST_P(Ending, ThreadLocalDestructorAllocatesAndFrees) {
  expect_that_late_user_ran(run({card()}, [&] { on_another_thread([] { thread_user.start(); }); }));
}

TEST_P(Ending, ThreadExitHandlerThatRunsAfterTheShimsAllocatesAndFrees) {
  expect_that_late_user_ran(run({card()}, [&] {
    // Handlers run in the order of their keys, and the shim makes its own at its first use.
    use_temporary(small_block, CU_STREAM_PER_THREAD);
    pthread_key_t key{};
    ASSERT_EQ(pthread_key_create(&key, [](void* user) { delete static_cast<LateUser*>(user); }), 0);
    on_another_thread([&] {
      auto* const user = new LateUser;
      user->start();
      pthread_setspecific(key, user);
    });
  }));
}

TEST_P(Ending, ThreadsThatComeAndGoLeaveBoundedMemoryAndEvents) {
  const Log log = run({card("4G")}, [&] {
    for (int i = 0; i < 200; ++i) {
      on_another_thread([] {
        const CUdeviceptr large = allocate(large_block, CU_STREAM_PER_THREAD);
        std::vector<CUdeviceptr> small(8);
        for (CUdeviceptr& block : small) block = allocate(256 * kib, CU_STREAM_PER_THREAD);
        EXPECT_OK(sim::touch(CU_STREAM_PER_THREAD, small.back(), 256 * kib));
        EXPECT_OK(cuMemFreeAsync(large, CU_STREAM_PER_THREAD));
        for (const CUdeviceptr block : small)
          EXPECT_OK(cuMemFreeAsync(block, CU_STREAM_PER_THREAD));
        // The work finishes, and nobody tells the shim.
        EXPECT_FALSE(sim::is_held_back(CU_STREAM_PER_THREAD));
      });
    }
    EXPECT_LE(sim::usage().events, 32U);
  });
  EXPECT_LE(log.summary("async").peak_reserved, 64 * mib);
}

TEST_P(Ending, ChildForkedWhileAThreadAllocatesGetsTheDriversRefusalAndNoSummary) {
  const Log log = run({card()}, [&] {
    const CUdeviceptr block = allocate(mib, stream);
    fill(block, mib, 4, stream);
    use_temporary(small_block, stream);
    std::atomic<bool> done = false;
    std::thread busy([&] {
      while (!done) EXPECT_OK(cuMemFreeAsync(allocate(large_block, other_stream), other_stream));
    });
    for (int i = 0; i < 5; ++i) {
      const pid_t child = fork();
      if (child == 0) {
        alarm(20);
        CUdeviceptr cached = 0;
        const bool refused =
            cuMemAllocAsync(&cached, small_block, stream) == CUDA_ERROR_NOT_INITIALIZED &&
            cuMemFreeAsync(block, stream) == CUDA_ERROR_NOT_INITIALIZED;
        // A sanitizer's own exit handlers miss the threads that the child lacks.
        (under_sanitizer ? _exit : std::exit)(refused ? EXIT_SUCCESS : EXIT_FAILURE);
      }
      int status = -1;
      EXPECT_EQ(waitpid(child, &status, 0), child);
      EXPECT_EQ(status, 0);
    }
    done = true;
    busy.join();
    EXPECT_TRUE(holds(block, mib, 4, stream));
  });
  EXPECT_EQ(log.summary("async").live, mib);
  EXPECT_EQ(log.choices("async").size(), 1U);
}

TEST_P(Ending, ResetWarnsOnlyOfLiveSlabBlocksAndEachCanBeFreedOnce) {
  const Log log = run({card()}, [&] {
    const CUdeviceptr small = allocate(small_block, stream);
    const CUdeviceptr large = allocate(large_block, stream);
    use_temporary(small_block, stream);
    reset_device();
    EXPECT_OK(cuMemFreeAsync(small, stream));
    EXPECT_OK(cuMemFree(large));
    EXPECT_EQ(cuMemFreeAsync(small, stream), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(used(default_pool()), 0U);
  });
  EXPECT_EQ(log.warnings.size(), on_slabs() ? 1U : 0U) << log.text;
  EXPECT_EQ(log.warned("cuDevicePrimaryCtxReset", "2 live block"), on_slabs());
}

TEST_P(Ending, FreeOfABlockFromBeforeAResetSparesLaterBlocks) {
  run({card()}, [&] {
    const CUdeviceptr earlier = allocate(mib, stream);
    reset_device();
    const CUdeviceptr later = allocate(mib, stream);
    fill(later, mib, 6, stream);
    EXPECT_OK(cuMemFreeAsync(earlier, stream));
    EXPECT_TRUE(can_allocate(mib, stream));
    EXPECT_TRUE(holds(later, mib, 6, stream));
    EXPECT_OK(cuMemFreeAsync(later, stream));
    EXPECT_EQ(used(default_pool()), 0U);
  });
}

TEST_P(Ending, RepeatedResetsWithNothingLiveAreSilentAndHoldNothing) {
  const Log log = run({card()}, [&] {
    for (int i = 0; i < 10; ++i) {
      use_temporary(small_block, stream);
      use_temporary(large_block, other_stream);
      reset_device();
    }
    EXPECT_OK(cuCtxSynchronize());
    EXPECT_EQ(held_bytes(), 0U);
  });
  EXPECT_TRUE(log.warnings.empty()) << log.text;
  EXPECT_EQ(log.summary("async").peak_reserved, 32 * mib);
}

using Racing = Scenario;

TEST_F(Racing, LastReleaseIsSeenThoughAnotherThreadRetainsAtOnce) {
  run({}, [&] {
    const auto use_and_release = [] {
      for (int i = 0; i < 500 && !HasFailure(); ++i) {
        CUcontext primary = nullptr;
        void* block = nullptr;
        unsigned flags = 0;
        EXPECT_OK(cuDevicePrimaryCtxRetain(&primary, device));
        EXPECT_OK(cuCtxSetCurrent(primary));
        EXPECT_OK(cuMemHostAlloc(&block, 4 * kib, 0));
        EXPECT_OK(cuMemHostGetFlags(&flags, block));
        EXPECT_OK(cuMemFreeHost(block));
        EXPECT_OK(cuCtxSetCurrent(nullptr));
        EXPECT_OK(cuDevicePrimaryCtxRelease(device));
        if (i % 3 == 0) usleep(20);
      }
    };
    EXPECT_OK(cuDevicePrimaryCtxRelease(device));
    std::thread other(use_and_release);
    use_and_release();
    other.join();
    EXPECT_OK(cuDevicePrimaryCtxRetain(&context, device));
    EXPECT_OK(cuCtxSetCurrent(context));
    reset_device();
  });
}

TEST_F(Racing, DeferredFreeLeavesAloneAContextThatIsBeingDestroyed) {
  run({"POOLSHIM_PINNED=deferred"}, [&] {
    std::atomic<bool> done{false};
    std::thread other([&] {
      while (!done) {
        CUcontext created = create_context();
        usleep(10);
        EXPECT_OK(cuCtxDestroy(created));
      }
    });
    for (int i = 0; i < 3000; ++i) {
      void* block = nullptr;
      EXPECT_OK(cuMemHostAlloc(&block, 4 * kib, 0));
      EXPECT_OK(cuMemFreeHost(block));
      if (i % 16 == 0) {
        EXPECT_OK(cuCtxSynchronize());
      }
    }
    done = true;
    other.join();
  });
}

TEST_F(Racing, CaptureBeginsWhileACachedFreeWaitsForTheCapturingThread) {
  run({}, [&] {
    void* block = nullptr;
    EXPECT_OK(cuMemHostAlloc(&block, 4 * kib, 0));
    const auto gate = hold(stream);
    const std::size_t waits = sim::call_count("cuCtxSynchronize");
    std::thread freeing([&] { on_another_thread([&] { EXPECT_OK(cuMemFreeHost(block)); }); });
    EXPECT_TRUE(eventually([&] { return sim::call_count("cuCtxSynchronize") > waits; }));
    CUgraph graph = nullptr;
    EXPECT_OK(cuStreamBeginCapture(other_stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    EXPECT_OK(cuStreamEndCapture(other_stream, &graph));
    EXPECT_OK(cuGraphDestroy(graph));
    gate->open();
    freeing.join();
  });
}

}  // namespace
}  // namespace scenario
