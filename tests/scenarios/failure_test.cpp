// A call that the shim makes for itself fails, or a kernel has trapped.
#include "scenarios/scenario.hpp"

namespace scenario {
namespace {

class Failure : public OnEachBacking {
 protected:
  static std::vector<const char*> growth_calls() {
    if (on_slabs()) return {"cuMemAlloc"};
    return {"cuMemAddressReserve", "cuMemCreate", "cuMemMap", "cuMemSetAccess"};
  }
};
INSTANTIATE_ON_EACH_BACKING(Failure);

TEST_P(Failure, FailedGrowthIsReportedHoldsNothingAndLeavesThePoolUsable) {
  for (const char* call : growth_calls()) {
    for (const CUresult code : {CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_UNKNOWN}) {
      SCOPED_TRACE(call);
      run({card("512M")}, [&] {
        sim::fail_randomly(call, 1, code);
        CUdeviceptr block = 1;
        EXPECT_EQ(cuMemAllocAsync(&block, 96 * mib, stream), code);
        EXPECT_EQ(block, 0U);
        EXPECT_EQ(held_bytes(), 0U);
        EXPECT_EQ(reserved(default_pool()), 0U);
        EXPECT_EQ(used(default_pool()), 0U);

        sim::clear_failures();
        use_temporary(512 * mib, stream);
        EXPECT_TRUE(can_allocate(small_block, stream));
      });
    }
  }
}

using PartialGrowth = Scenario;

TEST_F(PartialGrowth, ChunksMappedBeforeTheFailureGoBackAndLiveBlocksStay) {
  for (const char* call : {"cuMemCreate", "cuMemMap"}) {
    SCOPED_TRACE(call);
    run({"SIM_DEVICES=maxwell:512M"}, [&] {
      const CUdeviceptr live = allocate(mib, stream);
      fill(live, mib, 5, stream);
      sim::fail_nth(call, 3, CUDA_ERROR_UNKNOWN);
      CUdeviceptr block = 0;
      EXPECT_EQ(cuMemAllocAsync(&block, 256 * mib, stream), CUDA_ERROR_UNKNOWN);
      EXPECT_EQ(held_bytes(), 32 * mib);
      use_temporary(511 * mib, stream);
      EXPECT_TRUE(holds(live, mib, 5, stream));
    });
  }
}

TEST_P(Failure, BlockWhoseFreeGetsNoEventIsStillThePrograms) {
  for (const char* call : {"cuEventCreate", "cuEventRecord"}) {
    SCOPED_TRACE(call);
    run({card()}, [&] {
      const CUdeviceptr block = allocate(large_block, stream);
      sim::fail_nth(call, 1, CUDA_ERROR_UNKNOWN);
      EXPECT_EQ(cuMemFreeAsync(block, stream), CUDA_ERROR_UNKNOWN);
      EXPECT_EQ(used(default_pool()), large_block);
      EXPECT_NE(use_temporary(large_block, stream), block);
      EXPECT_OK(cuMemFreeAsync(block, stream));
      EXPECT_EQ(used(default_pool()), 0U);
    });
  }
}

TEST_P(Failure, FailedQueryIsNotTakenForCompletion) {
  for (const CUresult code : {CUDA_ERROR_UNKNOWN, CUDA_ERROR_INVALID_HANDLE,
                              CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, CUDA_ERROR_DEINITIALIZED}) {
    for (const std::size_t bytes : {small_block, 32 * mib}) {
      run({card()}, [&] {
        const auto gate = hold(stream);
        const CUdeviceptr pending = use_temporary(bytes, stream);
        sim::fail_randomly("cuEventQuery", 1, code);
        sim::fail_randomly("cuStreamQuery", 1, code);
        EXPECT_OK(cuMemPoolTrimTo(default_pool(), 0));
        EXPECT_EQ(held_bytes(), 32 * mib);
        EXPECT_NE(use_temporary(32 * mib, other_stream), pending);
        EXPECT_GT(sim::call_count(bytes == small_block ? "cuStreamQuery" : "cuEventQuery"), 0U);
        sim::clear_failures();
      });
    }
  }
}

TEST_P(Failure, FailedSynchronisationIsNotTakenForCompletion) {
  run({card()}, [&] {
    const auto gate = hold(stream);
    const CUdeviceptr pending = use_temporary(32 * mib, stream);
    for (const char* call : {"cuStreamQuery", "cuStreamSynchronize", "cuCtxSynchronize"}) {
      sim::fail_nth(call, 1, CUDA_ERROR_UNKNOWN);
    }
    EXPECT_EQ(cuStreamQuery(stream), CUDA_ERROR_UNKNOWN);
    EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_UNKNOWN);
    EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_UNKNOWN);
    EXPECT_NE(use_temporary(32 * mib, other_stream), pending);
  });
}

TEST_P(Failure, BlockIsNotTakenOverWhenTheWaitForItFails) {
  run({card("64M")}, [&] {
    const auto gate = hold(stream);
    const CUdeviceptr pending = use_temporary(64 * mib, stream);
    sim::fail_nth("cuStreamWaitEvent", 1, CUDA_ERROR_UNKNOWN);
    CUdeviceptr block = 0;
    EXPECT_EQ(cuMemAllocAsync(&block, 64 * mib, other_stream), CUDA_ERROR_UNKNOWN);
    EXPECT_EQ(use_temporary(64 * mib, other_stream), pending);
    EXPECT_TRUE(sim::is_held_back(other_stream));
  });
}

TEST_P(Failure, StickyErrorReachesEvenTheFastPathUntilAReset) {
  for (const char* server : {"POOLSHIM_ASYNC=pool", "POOLSHIM_ASYNC=sync"}) {
    run({card(), server}, [&] {
      const CUdeviceptr small = allocate(small_block, stream);
      const CUdeviceptr large = allocate(large_block, stream);
      use_temporary(small_block, stream);
      sim::raise_sticky_error(context);

      CUdeviceptr block = 0;
      EXPECT_EQ(cuMemAllocAsync(&block, small_block, stream), CUDA_ERROR_LAUNCH_FAILED);
      EXPECT_EQ(cuMemAllocAsync(&block, large_block, other_stream), CUDA_ERROR_LAUNCH_FAILED);
      EXPECT_EQ(cuMemFreeAsync(small, stream), CUDA_ERROR_LAUNCH_FAILED);
      EXPECT_EQ(cuMemFreeAsync(large, stream), CUDA_ERROR_LAUNCH_FAILED);

      reset_device();
      EXPECT_TRUE(can_allocate(small_block, stream));
      EXPECT_TRUE(can_allocate(large_block, stream));
    });
  }
}

}  // namespace
}  // namespace scenario
