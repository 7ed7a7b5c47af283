// When freed memory must not be kept, and that giving it back never waits for the device.
#include <unistd.h>

#include "contract/host_memory.hpp"
#include "scenarios/scenario.hpp"

namespace scenario {
namespace {

using Holding = Scenario;

TEST_F(Holding, ExportedAllocationIsReallyFreed) {
  run({"POOLSHIM_MODE=fast"}, [] {
    const std::size_t before = held_bytes();
    {
      const DeviceBuffer buffer(4 * mib);
      int file = -1;
      EXPECT_OK(cuMemGetHandleForAddressRange(&file, buffer.address, 4 * mib,
                                              CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
      close(file);
    }
    EXPECT_EQ(held_bytes(), before);
  });
}

TEST_F(Holding, SmallCachedBlocksAreNotPromisedAsFreeMemory) {
  run({"POOLSHIM_MODE=fast"}, [&] {
    const std::size_t before = share_of_card(100);
    { const DeviceBuffer first(mib), second(mib), large(8 * mib); }
    auto gate = hold(stream);
    EXPECT_EQ(share_of_card(100), before - 2 * mib);
    gate.reset();
    EXPECT_OK(cuStreamSynchronize(stream));
    EXPECT_EQ(share_of_card(100), before);
    EXPECT_EQ(held_bytes(), 8 * mib);
  });
}

// The real driver may wait for the device in an allocation that fails, and in making a stream.
TEST_F(Holding, CacheMakesRoomBeforeTheDriverIsAskedAndWithoutANewStream) {
  for (const std::size_t size : {400 * mib, 256 * kib}) {
    run({"SIM_DEVICES=modern:512M", "POOLSHIM_MODE=fast", "POOLSHIM_RETAIN=100%"}, [&] {
      { const DeviceBuffer freed(200 * mib); }
      const auto gate = hold(stream);
      const std::uint64_t streams = sim::call_count("cuStreamCreate");
      const std::uint64_t allocations = sim::call_count("cuMemAlloc");
      std::vector<CUdeviceptr> blocks(400 * mib / size);
      for (CUdeviceptr& block : blocks) ASSERT_EQ(cuMemAlloc(&block, size), CUDA_SUCCESS);
      EXPECT_EQ(sim::call_count("cuMemAlloc") - allocations, blocks.size());
      EXPECT_EQ(sim::call_count("cuStreamCreate"), streams);
    });
  }
}

TEST_F(Holding, TrimDoesNotWaitForAStreamThatNeverUsedAPool) {
  for (const bool is_destroyed : {false, true}) {
    run({"SIM_DEVICES=vgpu", "SIM_DRIVER_VERSION=12020", "POOLSHIM_RETAIN=100%"}, [&] {
      use_temporary(mib, stream);
      EXPECT_OK(cuStreamSynchronize(stream));
      auto gate = hold(other_stream);
      if (is_destroyed) destroy(other_stream);
      EXPECT_OK(cuMemPoolTrimTo(default_pool(), 0));
      gate.reset();
      EXPECT_TRUE(eventually(
          [] { return cuMemPoolTrimTo(default_pool(), 0) == CUDA_SUCCESS && held_bytes() == 0; }));
    });
  }
}

TEST_F(Holding, IdleSlabMakesRoomOnceTheDeviceHasDoneItsEarlierWork) {
  run({"SIM_DEVICES=vgpu:512M", "POOLSHIM_RETAIN=100%"}, [&] {
    use_temporary(300 * mib, stream);
    EXPECT_OK(cuStreamSynchronize(stream));
    const auto gate = hold(other_stream);
    sim::before_nth("cuStreamQuery", 20, [&] {
      EXPECT_EQ(sim::call_count("cuMemFree"), 0U);
      gate->open();
    });
    const DeviceBuffer buffer(400 * mib);
  });
}

TEST_F(Holding, IdleSlabMakesRoomOnADeviceThatIsKeptFed) {
  run({"SIM_DEVICES=vgpu:512M", "POOLSHIM_RETAIN=100%"}, [&] {
    use_temporary(300 * mib, stream);
    EXPECT_OK(cuStreamSynchronize(stream));
    sim::fail_randomly("cuStreamQuery", 1, CUDA_ERROR_NOT_READY);
    const DeviceBuffer buffer(400 * mib);
    sim::clear_failures();
  });
}

TEST_F(Holding, CachedBlockStaysWhereFreeingItWouldWait) {
  run({"POOLSHIM_MODE=fast", "SIM_DEVICES=modern:512M", "POOLSHIM_RETAIN=100%"}, [&] {
    { const DeviceBuffer cached(300 * mib); }
    const auto gate = hold(other_stream);
    sim::fail_nth("cuMemFreeAsync", 1, CUDA_ERROR_NOT_SUPPORTED);
    const DeviceBuffer buffer(400 * mib);
    EXPECT_EQ(sim::call_count("cuMemFree"), 0U);
    gate->open();
  });
}

TEST_F(Holding, DeviceThatStaysBusyEndsInAnExplainedFailureAndNoHang) {
  const Log log = run({"SIM_DEVICES=vgpu:512M", "POOLSHIM_RETAIN=100%"}, [&] {
    use_temporary(300 * mib, stream);
    EXPECT_OK(cuStreamSynchronize(stream));
    auto* const word = reinterpret_cast<std::uint32_t*>(pin(sizeof(std::uint32_t)));
    *word = 0;
    EXPECT_OK(cuStreamWaitValue32(other_stream, as_address(word), 1, CU_STREAM_WAIT_VALUE_GEQ));
    CUdeviceptr block = 0;
    EXPECT_EQ(cuMemAlloc(&block, 400 * mib), CUDA_ERROR_OUT_OF_MEMORY);
    *word = 1;
  });
  EXPECT_TRUE(log.warned("", "the device stayed busy"));
}

class Sanitizer : public Scenario {
 protected:
  Log run_watched(Variables variables, const std::function<void()>& program) {
    variables.emplace_back("NV_SANITIZER_INJECTION_TRANSPORT_TYPE=uds");
    variables.emplace_back("POOLSHIM_MODE=fast");
    return run(variables, program);
  }
};

TEST_F(Sanitizer, SeesTheDriversOwnPoolsAndNoCaches) {
  const Log log = run_watched({}, [&] {
    const SimUsage before = sim::usage();
    use_temporary(kib, stream);
    EXPECT_OK(cuStreamSynchronize(stream));
    pin_and_free(mib);
    { const DeviceBuffer buffer(4 * mib); }
    EXPECT_EQ(sim::call_count("cuMemAllocAsync"), 1U);
    EXPECT_EQ(sim::usage().device_bytes, before.device_bytes);
    EXPECT_EQ(sim::usage().pinned_bytes, before.pinned_bytes);
  });
  for (const char* feature : {"async", "pinned", "malloc"}) {
    EXPECT_TRUE(log.decided(feature, "native", "compute-sanitizer"));
  }
}

TEST_F(Sanitizer, SeesOneAllocationABlockWhereTheDriverHasNoPools) {
  const Log log = run_watched({"SIM_DEVICES=maxwell"}, [&] {
    const SimUsage before = sim::usage();
    const CUdeviceptr on_device = allocate(kib, stream);
    const CUdeviceptr on_host = allocate(kib, create_host_pool(), stream);
    EXPECT_EQ(sim::usage().device_bytes, before.device_bytes + kib);
    EXPECT_EQ(sim::usage().pinned_bytes, before.pinned_bytes + kib);
    EXPECT_OK(cuMemFreeAsync(on_device, stream));
    EXPECT_OK(cuMemFreeAsync(on_host, stream));
    EXPECT_EQ(sim::usage().device_bytes, before.device_bytes);
    EXPECT_EQ(sim::usage().pinned_bytes, before.pinned_bytes);
  });
  EXPECT_TRUE(log.decided("async", "sync", "compute-sanitizer"));
}

TEST_F(Sanitizer, DoesNotOverruleAnOptionThatIsSet) {
  const Log log = run_watched({"POOLSHIM_ASYNC=pool"}, [&] { use_temporary(kib, stream); });
  EXPECT_TRUE(log.decided("async", "pool", "POOLSHIM_ASYNC"));
}

}  // namespace
}  // namespace scenario
