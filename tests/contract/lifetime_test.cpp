// Blocks and pools as streams, threads and contexts come and go.
#include <array>
#include <thread>

#include "contract/fixture.hpp"

namespace contract {
namespace {

constexpr std::array sizes{small_block, large_block};

// Leaves blocks with the stream whose frees nobody has seen complete.
void leave_frees_pending(CUstream stream) {
  for (const std::size_t bytes : sizes) EXPECT_TRUE(can_allocate(bytes, stream)) << bytes;
}

// A second context on the device, current from its construction to its destruction.
class SecondContext {
 public:
  SecondContext() {
    handle = create_context();
    EXPECT_OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  }
  SecondContext(const SecondContext&) = delete;
  SecondContext& operator=(const SecondContext&) = delete;
  ~SecondContext() { EXPECT_OK(cuCtxDestroy(handle)); }

  CUcontext handle = nullptr;
  CUstream stream = nullptr;
};

class Lifetime : public DriverTest {
 protected:
  void SetUp() override {
    DriverTest::SetUp();
    pool = new_pool();
    set_release_threshold(pool, UINT64_MAX);
    EXPECT_OK(cuDeviceSetMemPool(device, pool));
  }

  std::uint64_t reserved_after_trim() {
    EXPECT_OK(cuCtxSynchronize());
    EXPECT_OK(cuMemPoolTrimTo(pool, 0));
    return reserved(pool);
  }

  CUmemoryPool pool = nullptr;
};

TEST_F(Lifetime, BlockOutlivesItsStream) {
  CUstream doomed = new_stream();
  const CUdeviceptr block = allocate(small_block, doomed);
  fill(block, small_block, 1, doomed);
  EXPECT_OK(cuStreamSynchronize(doomed));
  destroy(doomed);
  leave_frees_pending(new_stream());
  EXPECT_TRUE(holds(block, small_block, 1, stream));
  EXPECT_OK(cuMemFreeAsync(block, stream));
}

TEST_F(Lifetime, DestroyedStreamsStrandNoMemory) {
  for (int i = 0; i < 8; ++i) {
    CUstream doomed = new_stream();
    leave_frees_pending(doomed);
    destroy(doomed);
  }
  EXPECT_EQ(reserved_after_trim(), 0U);
}

TEST_F(Lifetime, ExitedThreadsStrandNoMemory) {
  for (CUstream on : {stream, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD}) {
    on_another_thread([on] { leave_frees_pending(on); });
  }
  EXPECT_EQ(reserved_after_trim(), 0U);
}

TEST_F(Lifetime, BlockOutlivesItsThread) {
  CUdeviceptr block = 0;
  on_another_thread([&] {
    block = allocate(small_block, stream);
    fill(block, small_block, 1, stream);
  });
  EXPECT_TRUE(holds(block, small_block, 1, stream));
  EXPECT_OK(cuMemFreeAsync(block, stream));
  EXPECT_EQ(reserved_after_trim(), 0U);
}

TEST_F(Lifetime, ConcurrentThreadsKeepTheirOwnBytes) {
  const auto work = [this](CUstream on, unsigned char value) {
    EXPECT_OK(cuCtxSetCurrent(context));
    for (std::size_t step = 0; step < 50; ++step) {
      const std::size_t bytes = std::size_t{1} << (step * 5 % 22);
      const CUdeviceptr block = allocate(bytes, on);
      fill(block, bytes, value, on);
      EXPECT_TRUE(holds(block, bytes, value, on));
      fill(block, bytes, 0, on);
      EXPECT_OK(cuMemFreeAsync(block, on));
    }
  };
  std::array threads{std::thread(work, stream, 1), std::thread(work, stream, 2),
                     std::thread(work, other_stream, 3),
                     std::thread(work, CU_STREAM_PER_THREAD, 4)};
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(used(pool), 0U);
}

TEST_F(Lifetime, ExplicitStreamNeedsNoCurrentContext) {
  EXPECT_OK(cuCtxSetCurrent(nullptr));
  for (const std::size_t bytes : sizes) EXPECT_OK(cuMemFreeAsync(allocate(bytes, stream), stream));
}

TEST_F(Lifetime, ContextsOfOneDeviceShareItsPools) {
  CUmemoryPool first_default = default_pool();
  leave_frees_pending(stream);
  leave_frees_pending(CU_STREAM_LEGACY);
  const SecondContext second;
  EXPECT_EQ(default_pool(), first_default);
  EXPECT_EQ(current_pool(), pool);
  leave_frees_pending(second.stream);
  leave_frees_pending(CU_STREAM_LEGACY);

  const CUdeviceptr block = allocate(large_block, stream);
  EXPECT_EQ(used(pool), large_block);
  EXPECT_OK(cuMemFreeAsync(block, stream));
  CUcontext current = nullptr;
  EXPECT_OK(cuCtxGetCurrent(&current));
  EXPECT_EQ(current, second.handle);
}

TEST_F(Lifetime, PoolWorksAfterAContextIsDestroyedWithFreesPending) {
  for (int round = 0; round < 2; ++round) {
    const SecondContext second;
    leave_frees_pending(second.stream);
    leave_frees_pending(CU_STREAM_LEGACY);
  }
  leave_frees_pending(stream);
  EXPECT_EQ(reserved_after_trim(), 0U);
}

TEST_F(Lifetime, BlockOutlivesItsContext) {
  CUdeviceptr block = 0;
  {
    const SecondContext second;
    block = allocate(large_block, second.stream);
    fill(block, large_block, 1, second.stream);
    EXPECT_OK(cuStreamSynchronize(second.stream));
  }
  EXPECT_TRUE(holds(block, large_block, 1, stream));
  EXPECT_OK(cuMemFreeAsync(block, stream));
}

using Reset = DriverTest;

TEST_F(Reset, AllocationWorksAfterAResetWithFreesPending) {
  for (CUstream on : {stream, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD}) leave_frees_pending(on);
  reset_device();
  for (CUstream on : {stream, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD}) leave_frees_pending(on);
}

TEST_F(Reset, BlockFromBeforeAResetCanBeFreed) {
  const CUdeviceptr old_block = allocate(large_block, stream);
  reset_device();
  const CUdeviceptr new_block = allocate(large_block, stream);
  fill(new_block, large_block, 1, stream);
  EXPECT_OK(cuMemFreeAsync(old_block, stream));
  leave_frees_pending(stream);
  EXPECT_TRUE(holds(new_block, large_block, 1, stream));
  EXPECT_OK(cuMemFreeAsync(new_block, stream));
}

TEST_F(Reset, BlockOutlivesAReset) {
  const CUdeviceptr block = allocate(large_block, stream);
  fill(block, large_block, 1, stream);
  EXPECT_OK(cuStreamSynchronize(stream));
  reset_device();
  EXPECT_TRUE(holds(block, large_block, 1, stream));
  EXPECT_OK(cuMemFreeAsync(block, stream));
}

}  // namespace
}  // namespace contract
