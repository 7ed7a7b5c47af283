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

void leave_in_cache(std::size_t bytes, std::size_t each) {
  std::vector<CUdeviceptr> blocks(bytes / each);
  for (CUdeviceptr& block : blocks) EXPECT_OK(cuMemAlloc(&block, each));
  for (const CUdeviceptr block : blocks) EXPECT_OK(cuMemFree(block));
}

const Variables small_card{"SIM_DEVICES=modern:512M", "POOLSHIM_MODE=fast", "POOLSHIM_RETAIN=100%"};

// Making a stream can wait for the real device too.
TEST_F(Holding, CacheMakesRoomWithoutAWaitOrANewStream) {
  CUdeviceptr block = 0;
  std::size_t pitch = 0;
  const std::function<void()> ways_to_take_400_mib[] = {
      [&] { EXPECT_OK(cuMemAlloc(&block, 400 * mib)); },
      [&] { EXPECT_OK(cuMemAllocPitch(&block, &pitch, 256, 800 * kib, 4)); },
      [] {
        CUarray array = nullptr;
        const CUDA_ARRAY_DESCRIPTOR shape{10 * kib, 10 * kib, CU_AD_FORMAT_FLOAT, 1};
        EXPECT_OK(cuArrayCreate(&array, &shape));
      },
      [&] {
        for (int i = 0; i < 400; ++i)
          on_another_thread([&] { EXPECT_OK(cuMemAlloc(&block, mib)); });
      }};
  for (const std::size_t cached_size : {200 * mib, 512 * kib}) {
    for (const auto& take : ways_to_take_400_mib) {
      run(small_card, [&] {
        leave_in_cache(200 * mib, cached_size);
        run_and_destroy_a_graph(stream);
        const auto gate = hold(stream);
        const std::uint64_t streams = sim::call_count("cuStreamCreate");
        take();
        EXPECT_EQ(sim::call_count("cuStreamCreate"), streams);
      });
    }
  }
}

TEST_F(Holding, AllocationThatJustFitsDuringACaptureFreesNothing) {
  run(small_card, [&] {
    leave_in_cache(200 * mib, 200 * mib);
    const auto gate = hold(stream);
    CUdeviceptr block = 0;
    CUgraph graph = nullptr;
    EXPECT_OK(cuStreamBeginCapture(other_stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    EXPECT_OK(cuMemAlloc(&block, 308 * mib));
    allocate(100 * mib, other_stream);
    EXPECT_OK(cuStreamEndCapture(other_stream, &graph));
    EXPECT_EQ(sim::call_count("cuMemFree"), 0U);
  });
}

TEST_F(Holding, CallsThatNeverWaitRunOutAtOnceAndLogTheLimit) {
  const std::function<void()> calls[] = {
      [&] {
        CUdeviceptr block = 0;
        EXPECT_EQ(cuMemAllocAsync(&block, 300 * mib, other_stream), CUDA_ERROR_OUT_OF_MEMORY);
      },
      [] {
        CUmemAllocationProp properties{};
        properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = device_location();
        CUmemGenericAllocationHandle handle = 0;
        EXPECT_EQ(cuMemCreate(&handle, 300 * mib, &properties, 0), CUDA_ERROR_OUT_OF_MEMORY);
      }};
  for (const auto& call : calls) {
    for (const bool is_emulated : {false, true}) {
      const std::string card =
          is_emulated ? "POOLSHIM_EMULATE=vgpu,memory=512M" : "SIM_DEVICES=vgpu:512M";
      const Log log = run({card, "POOLSHIM_VMM=supply"}, [&] {
        const DeviceBuffer live(300 * mib);
        run_and_destroy_a_graph(stream);
        const auto gate = hold(stream);
        call();
      });
      EXPECT_EQ(log.text.find(R"("kind":"limit")") != std::string::npos, is_emulated) << log.text;
    }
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
