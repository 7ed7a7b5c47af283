// Nothing of one owner reaches the next, and freed memory is unknown to every query.
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "contract/host_memory.hpp"

namespace contract {
namespace {

enum class Source { device, pinned, pool };

class Ownership : public DriverTest, public testing::WithParamInterface<Source> {
 protected:
  static constexpr std::size_t size = 4 * mib;

  CUdeviceptr take() {
    CUdeviceptr block = 0;
    switch (GetParam()) {
      case Source::device: EXPECT_OK(cuMemAlloc(&block, size)); break;
      case Source::pinned: block = as_address(pin(size)); break;
      case Source::pool: block = allocate(size, stream); break;
    }
    EXPECT_OK(cuStreamSynchronize(stream));
    return block;
  }

  void give_back(CUdeviceptr block) {
    switch (GetParam()) {
      case Source::device: EXPECT_OK(cuMemFree(block)); break;
      case Source::pinned: EXPECT_OK(cuMemFreeHost(as_pointer(block))); break;
      case Source::pool: EXPECT_OK(cuMemFreeAsync(block, stream)); break;
    }
  }

  static CUresult set_sync_memops(CUdeviceptr block, unsigned on) {
    return cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, block);
  }

  static bool syncs_memops(CUdeviceptr block) {
    return pointer_attribute(block, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS) != 0;
  }
};

constexpr std::array source_names{"device", "pinned", "pool"};
INSTANTIATE_TEST_SUITE_P(, Ownership, testing::Values(Source::device, Source::pinned, Source::pool),
                         [](const auto& source) { return source_names.at(source.index); });

TEST_P(Ownership, SyncMemopsBelongsToOneBlockAndOneOwner) {
  const CUdeviceptr neighbour = take();
  CUdeviceptr block = take();
  EXPECT_OK(set_sync_memops(block + 1, 1));
  EXPECT_TRUE(syncs_memops(block));
  EXPECT_FALSE(syncs_memops(neighbour));
  EXPECT_OK(set_sync_memops(block, 0));
  EXPECT_FALSE(syncs_memops(block));
  EXPECT_OK(set_sync_memops(block, 1));
  give_back(block);
  block = take();
  EXPECT_FALSE(syncs_memops(block));
  give_back(block);
  give_back(neighbour);
}

TEST_P(Ownership, SyncMemopsMakesAMemsetWait) {
  const CUdeviceptr block = take();
  EXPECT_OK(set_sync_memops(block, 1));
  EXPECT_TRUE(waits_for(*hold(nullptr), [&] { EXPECT_OK(cuMemsetD8(block, 1, kib)); }));
  give_back(block);
}

TEST_P(Ownership, FreedBlockIsUnknownToEveryQuery) {
  const CUdeviceptr block = take();
  give_back(block);
  const CUmemLocation location = device_location();
  std::uint64_t value = 0;
  CUdeviceptr address = 0;
  unsigned flags = 0;
  CUipcMemHandle handle{};
  constexpr CUresult invalid = CUDA_ERROR_INVALID_VALUE;
  EXPECT_EQ(cuPointerGetAttribute(&value, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, block), invalid);
  EXPECT_EQ(set_sync_memops(block, 1), invalid);
  EXPECT_EQ(cuMemGetAddressRange(&address, nullptr, block), CUDA_ERROR_NOT_FOUND);
  EXPECT_EQ(cuMemHostGetDevicePointer(&address, as_pointer(block), 0), invalid);
  EXPECT_EQ(cuMemHostGetFlags(&flags, as_pointer(block)), invalid);
  EXPECT_EQ(cuMemGetAccess(&address, &location, block), invalid);
  EXPECT_EQ(cuIpcGetMemHandle(&handle, block), invalid);
  EXPECT_EQ(cuMemHostUnregister(as_pointer(block)), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
}

using PoolBlock = DriverTest;

TEST_F(PoolBlock, IsNeitherHostMemoryNorAMappingOfTheProgram) {
  CUmemoryPool pool = new_pool();
  const CUdeviceptr block = allocate(32 * mib, pool, stream);
  const CUmemLocation location = device_location();
  CUdeviceptr answer = 1;
  unsigned flags = 0;
  EXPECT_OK(cuMemGetAccess(&answer, &location, block));
  EXPECT_EQ(answer, 0U);
  EXPECT_EQ(cuMemHostGetDevicePointer(&answer, as_pointer(block), 0), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemHostGetFlags(&flags, as_pointer(block)), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemUnmap(block, 32 * mib), CUDA_ERROR_INVALID_VALUE);
  EXPECT_OK(cuMemFreeAsync(block, stream));
}

TEST_F(PoolBlock, QueryForTokensDoesNotMakeItsNeighboursWait) {
  const CUdeviceptr asked = allocate(kib, stream);
  const CUdeviceptr neighbour = allocate(kib, stream);
  EXPECT_OK(cuStreamSynchronize(stream));
  CUDA_POINTER_ATTRIBUTE_P2P_TOKENS tokens{};
  EXPECT_OK(cuPointerGetAttribute(&tokens, CU_POINTER_ATTRIBUTE_P2P_TOKENS, asked));
  {
    const auto gate = hold(nullptr);
    EXPECT_OK(cuMemsetD8(neighbour, 1, kib));
  }
  for (const CUdeviceptr block : {asked, neighbour}) EXPECT_OK(cuMemFreeAsync(block, nullptr));
}

using Fork = DriverTest;

TEST_F(Fork, ChildKeepsThePinnedBytesThatItsParentHasFreed) {
  constexpr std::size_t size = 8 * mib;
  pin_and_free(size);
  char* const block = pin(size);
  write_on_cpu(block, size, 1);
  std::array<int, 2> go{};
  ASSERT_EQ(pipe(go.data()), 0);
  const pid_t child = fork();
  if (child == 0) {
    char byte = 0;
    _exit(read(go[0], &byte, 1) == 1 ? block[size / 2] : 0);
  }
  EXPECT_OK(cuMemFreeHost(block));
  char* const next = pin(size);
  write_on_cpu(next, size, 2);
  EXPECT_EQ(write(go[1], "", 1), 1);
  int status = 0;
  EXPECT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(WEXITSTATUS(status), 1);
  EXPECT_OK(cuMemFreeHost(next));
  for (const int end : go) close(end);
}

using FreeMemory = DriverTest;

TEST_F(FreeMemory, CanBeAllocatedWhenFreedBlocksSharePagesWithLiveOnes) {
  std::vector<CUdeviceptr> blocks(sim::present() ? 800 : 8000);
  for (CUdeviceptr& block : blocks) ASSERT_EQ(cuMemAlloc(&block, 512 * kib), CUDA_SUCCESS);
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    if (i % 4 == 0) continue;
    EXPECT_OK(cuMemFree(std::exchange(blocks[i], 0)));
  }
  CUdeviceptr rest = 0;
  EXPECT_OK(cuMemAlloc(&rest, share_of_card(100) - 512 * mib));
  EXPECT_OK(cuMemFree(rest));
  for (const CUdeviceptr block : blocks) EXPECT_OK(cuMemFree(block));
}

TEST_F(FreeMemory, PendingBlockOfAFullCardIsTakenOverWithoutWaiting) {
  const DeviceBuffer outside_the_pool(share_of_card(50));
  CUmemoryPool pool = new_pool();
  const std::size_t bytes = share_of_card(60);
  const CUdeviceptr first = allocate(bytes, pool, stream);
  run_and_destroy_a_graph(stream);
  const auto gate = hold(stream);
  EXPECT_OK(cuMemFreeAsync(first, stream));
  const CUdeviceptr second = allocate(bytes, pool, other_stream);
  gate->open();
  EXPECT_OK(cuMemFreeAsync(second, other_stream));
}

TEST_F(FreeMemory, IsAllocatedWithoutWaitingForTheDevice) {
  { const DeviceBuffer freed(share_of_card(12)); }
  run_and_destroy_a_graph(stream);
  const auto gate = hold(stream);
  CUdeviceptr most = 0;
  EXPECT_OK(cuMemAlloc(&most, share_of_card(95)));
  gate->open();
  EXPECT_OK(cuMemFree(most));
}

}  // namespace
}  // namespace contract
