// Several devices in one process.
#include "scenarios/scenario.hpp"

namespace scenario {
namespace {

// A device's primary context, a stream in it, and its default pool.
struct Card {
  explicit Card(CUdevice device) : ordinal(device) {
    EXPECT_OK(cuDevicePrimaryCtxRetain(&context, device));
    enter();
    EXPECT_OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    EXPECT_OK(cuDeviceGetDefaultMemPool(&pool, device));
  }

  void enter() const { EXPECT_OK(cuCtxSetCurrent(context)); }

  CUdevice ordinal;
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  CUmemoryPool pool = nullptr;
};

int device_of(CUdeviceptr block) {
  int ordinal = -1;
  EXPECT_OK(cuPointerGetAttribute(&ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, block));
  return ordinal;
}

CUresult set_access(CUmemoryPool pool, const Card& peer,
                    CUmemAccess_flags flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE) {
  const CUmemAccessDesc access{device_location(peer.ordinal), flags};
  return cuMemPoolSetAccess(pool, &access, 1);
}

// Whether a kernel on the card may write the block.
bool reaches(const Card& card, CUdeviceptr block, std::size_t bytes) {
  EXPECT_EQ(sim::violation_count(), 0U);
  EXPECT_OK(sim::touch(card.stream, block, bytes));
  EXPECT_OK(cuStreamSynchronize(card.stream));
  return sim::take_violations().empty();
}

using Devices = Scenario;

TEST_F(Devices, OldAndNewCardsEachGetTheirOwnChoiceAndSummary) {
  const Log log = run({"SIM_DEVICES=modern,maxwell,vgpu"}, [] {
    for (const CUdevice ordinal : {0, 1, 2}) {
      const Card card(ordinal);
      const std::size_t bytes = static_cast<std::size_t>(ordinal + 1) * mib;
      const CUdeviceptr block = allocate(bytes, card.stream);
      fill(block, bytes, 9, card.stream);
      EXPECT_TRUE(holds(block, bytes, 9, card.stream));
      EXPECT_EQ(device_of(block), ordinal);
      EXPECT_EQ(pool_of(block), card.pool);
      EXPECT_EQ(used(card.pool), bytes);
    }
    EXPECT_EQ(sim::call_count("cuMemAllocAsync"), 1U);
  });
  EXPECT_TRUE(log.decided("async", "native", "pools work", 0));
  EXPECT_TRUE(log.decided("async", "pool", "VMM", 1));
  EXPECT_TRUE(log.decided("async", "pool", "slabs", 2));
  EXPECT_EQ(log.summary("async", 1).live, 2 * mib);
  EXPECT_EQ(log.summary("async", 2).live, 3 * mib);
}

TEST_F(Devices, AllocationFollowsTheStreamAndNotTheCurrentContext) {
  run({"SIM_DEVICES=modern,maxwell,vgpu"}, [] {
    const std::vector<Card> cards{Card(0), Card(1), Card(2)};
    for (const Card& current : cards) {
      current.enter();
      for (const Card& card : cards) {
        EXPECT_EQ(device_of(allocate(32 * mib, card.stream)), card.ordinal);
      }
      EXPECT_EQ(device_of(allocate(small_block, nullptr)), current.ordinal);
      CUcontext afterwards = nullptr;
      EXPECT_OK(cuCtxGetCurrent(&afterwards));
      EXPECT_EQ(afterwards, current.context);
    }
  });
}

TEST_F(Devices, OurPoolAllocatesAndFreesOnAnotherDevicesStream) {
  for (const char* cards : {"SIM_DEVICES=modern,maxwell", "SIM_DEVICES=modern,vgpu",
                            "SIM_DEVICES=vgpu,maxwell", "SIM_DEVICES=maxwell,vgpu"}) {
    run({cards}, [&] {
      const Card owner(1);
      const Card user(0);
      for (const std::size_t bytes : {small_block, large_block}) {
        const CUdeviceptr block = allocate(bytes, owner.pool, user.stream);
        EXPECT_EQ(device_of(block), 1);
        EXPECT_EQ(used(owner.pool), bytes);
        EXPECT_EQ(held_bytes(0), 0U);
        const auto gate = hold(user.stream);
        EXPECT_OK(cuMemFreeAsync(block, user.stream));
        EXPECT_NE(use_temporary(bytes, owner.stream), block);
        EXPECT_EQ(used(owner.pool), 0U);
      }
    });
  }
}

TEST_F(Devices, PressureOnOneCardLeavesTheOthersIdleMemoryAlone) {
  run({"SIM_DEVICES=maxwell:256M,vgpu:256M", "POOLSHIM_RETAIN=100%"}, [] {
    for (const CUdevice ordinal : {0, 1}) {
      use_temporary(128 * mib, Card(ordinal).stream);
      EXPECT_OK(cuCtxSynchronize());
    }
    CUdeviceptr whole_card = 0;
    EXPECT_OK(cuMemAlloc(&whole_card, 256 * mib));
    EXPECT_EQ(held_bytes(0), 128 * mib);
  });
}

TEST_F(Devices, AccessIsRefusedToACardThatCannotBeAPeer) {
  run({"SIM_DEVICES=maxwell,vgpu"}, [] {
    const Card first(0);
    const Card second(1);
    EXPECT_EQ(set_access(first.pool, second), CUDA_ERROR_INVALID_DEVICE);
    EXPECT_EQ(set_access(second.pool, first), CUDA_ERROR_INVALID_DEVICE);
    EXPECT_TRUE(can_allocate(mib, second.stream));
  });
}

// A simulated vGPU has no peers, so these cards get their backing from a profile.
class Peers : public OnEachBacking {
 protected:
  void run_on_two_cards(const std::function<void(const Card& owner, const Card& peer)>& program) {
    run({"SIM_DEVICES=modern,modern", std::string("POOLSHIM_EMULATE=") + GetParam()}, [&] {
      const Card owner(0);
      const Card peer(1);
      program(owner, peer);
    });
  }
};
INSTANTIATE_ON_EACH_BACKING(Peers);

TEST_P(Peers, AccessGrantedFirstCoversLaterBlocks) {
  run_on_two_cards([](const Card& owner, const Card& peer) {
    EXPECT_OK(set_access(owner.pool, peer));
    EXPECT_TRUE(reaches(peer, allocate(small_block, owner.stream), small_block));
    EXPECT_TRUE(reaches(peer, allocate(96 * mib, owner.pool, peer.stream), 96 * mib));
  });
}

TEST_P(Peers, AccessGrantedLaterCoversLiveBlocksAndGrowth) {
  run_on_two_cards([](const Card& owner, const Card& peer) {
    const CUdeviceptr block = allocate(96 * mib, owner.stream);
    EXPECT_FALSE(reaches(peer, block, 96 * mib));
    EXPECT_OK(set_access(owner.pool, peer));
    EXPECT_TRUE(reaches(peer, block, 96 * mib));
    EXPECT_TRUE(reaches(peer, allocate(96 * mib, owner.stream), 96 * mib));
    EXPECT_FALSE(reaches(owner, allocate(mib, peer.stream), mib));
  });
}

TEST_P(Peers, AccessReadsBackAndCanBeRevoked) {
  run_on_two_cards([](const Card& owner, const Card& peer) {
    const CUdeviceptr block = allocate(mib, owner.stream);
    for (const auto flags : {CU_MEM_ACCESS_FLAGS_PROT_READWRITE, CU_MEM_ACCESS_FLAGS_PROT_NONE}) {
      CUmemLocation location = device_location(peer.ordinal);
      CUmemAccess_flags seen = CU_MEM_ACCESS_FLAGS_PROT_READ;
      EXPECT_OK(set_access(owner.pool, peer, flags));
      EXPECT_OK(cuMemPoolGetAccess(&seen, owner.pool, &location));
      EXPECT_EQ(seen, flags);
    }
    EXPECT_TRUE(reaches(owner, block, mib));
    // The link between two contexts that shares slabs stays, as other pools may need it.
    EXPECT_EQ(reaches(peer, block, mib), on_slabs());
  });
}

TEST_P(Peers, ProgramsOwnPeerCallsAnswerAsIfThePoolHadNoAccess) {
  run_on_two_cards([](const Card& owner, const Card& peer) {
    const CUdeviceptr block = allocate(mib, owner.stream);
    EXPECT_OK(set_access(owner.pool, peer));
    EXPECT_EQ(cuCtxDisablePeerAccess(owner.context), CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
    EXPECT_EQ(cuCtxEnablePeerAccess(owner.context, 1), CUDA_ERROR_INVALID_VALUE);
    EXPECT_OK(cuCtxEnablePeerAccess(owner.context, 0));
    EXPECT_EQ(cuCtxEnablePeerAccess(owner.context, 0), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    EXPECT_OK(cuCtxDisablePeerAccess(owner.context));
    EXPECT_EQ(cuCtxDisablePeerAccess(owner.context), CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
    EXPECT_TRUE(reaches(peer, block, mib));
  });
}

TEST_P(Peers, PoolKeepsItsAccessWhenTheProgramDisablesALinkThatCameFirst) {
  run_on_two_cards([](const Card& owner, const Card& peer) {
    EXPECT_OK(cuCtxEnablePeerAccess(owner.context, 0));
    EXPECT_OK(set_access(owner.pool, peer));
    const CUdeviceptr block = allocate(mib, owner.stream);
    EXPECT_EQ(cuCtxEnablePeerAccess(owner.context, 0), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    EXPECT_OK(cuCtxDisablePeerAccess(owner.context));
    EXPECT_TRUE(reaches(peer, block, mib));
  });
}

TEST_P(Peers, AccessOutlastsAResetOfTheOwner) {
  run_on_two_cards([&](const Card& owner, const Card& peer) {
    EXPECT_OK(set_access(owner.pool, peer));
    use_temporary(mib, owner.stream);
    reset_device();
    EXPECT_TRUE(reaches(peer, allocate(mib, stream), mib));
  });
}

TEST_P(Peers, AccessOutlastsAResetOfThePeer) {
  run_on_two_cards([](const Card& owner, const Card& peer) {
    EXPECT_OK(set_access(owner.pool, peer));
    const CUdeviceptr block = allocate(mib, owner.stream);
    EXPECT_OK(cuDevicePrimaryCtxReset(peer.ordinal));
    const Card renewed(peer.ordinal);
    EXPECT_TRUE(reaches(renewed, block, mib));
    EXPECT_TRUE(reaches(renewed, allocate(mib, owner.stream), mib));
  });
}

}  // namespace
}  // namespace scenario
