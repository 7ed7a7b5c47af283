// Starting and forking at awkward moments. Only this program's children load the driver.
#include <gtest/gtest.h>
#include <sys/syscall.h>

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <thread>
#include <vector>

#include "binding/process.hpp"
#include "driver/cuda_api.hpp"

namespace poolshim::test {
namespace {

#define SHIMMED(symbol) look_up<decltype(&(symbol))>(open_driver(), #symbol)
#define BARE(symbol) look_up_bare<decltype(&(symbol))>(open_driver(), #symbol)

// The simulator's controls. Its own header wants cuda.h with the usual renaming.
std::uint64_t calls_to(const char* name) {
  return look_up<std::uint64_t (*)(const char*)>(open_driver(), "sim_call_count")(name);
}

void fail_next(const char* name, CUresult code) {
  using FailNth = void (*)(const char*, std::uint64_t, CUresult);
  look_up<FailNth>(open_driver(), "sim_fail_nth")(name, 1, code);
}

void enter_context() {
  ASSERT_EQ(SHIMMED(cuInit)(0), CUDA_SUCCESS);
  CUcontext context = nullptr;
  ASSERT_EQ(SHIMMED(cuDevicePrimaryCtxRetain)(&context, 0), CUDA_SUCCESS);
  ASSERT_EQ(SHIMMED(cuCtxSetCurrent)(context), CUDA_SUCCESS);
}

// Under a profile without pools, only the substitutes can answer this.
bool has_default_pool() {
  CUmemoryPool pool = nullptr;
  return SHIMMED(cuDeviceGetDefaultMemPool)(&pool, 0) == CUDA_SUCCESS;
}

bool is_asleep(long thread) {
  std::string status;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), status);
  return status.find(") S ") != std::string::npos;
}

void (*plugin_constructor)() = nullptr;

TEST(Lifetime, LookupsMakeNoCudaCall) {
  in_child_process([] {
    void* address = nullptr;
    EXPECT_EQ(SHIMMED(cuGetProcAddress_v2)("cuMemAllocAsync", &address, 12000, 0, nullptr),
              CUDA_SUCCESS);
    EXPECT_TRUE(is_in_shim(address));
    for (const char* name : {"cuInit", "cuDriverGetVersion", "cuDeviceGetCount",
                             "cuDeviceGetAttribute", "cuCtxGetCurrent"}) {
      EXPECT_EQ(calls_to(name), 0U) << name;
    }
  });
}

TEST(Lifetime, FailedInitialisationIsNotRemembered) {
  in_child_process([] {
    setenv("POOLSHIM_EMULATE", "vgpu", 1);
    fail_next("cuInit", CUDA_ERROR_NO_DEVICE);
    EXPECT_EQ(SHIMMED(cuInit)(0), CUDA_ERROR_NO_DEVICE);
    EXPECT_FALSE(has_default_pool());
    enter_context();
    EXPECT_TRUE(has_default_pool());
  });
}

TEST(Lifetime, MemoryAllocatedAroundTheShimCanBeFreedThroughIt) {
  in_child_process([] {
    setenv("POOLSHIM_ASYNC", "pool", 1);
    enter_context();
    CUdeviceptr plain = 0;
    CUdeviceptr ordered = 0;
    void* pinned = nullptr;
    ASSERT_EQ(BARE(cuMemAlloc_v2)(&plain, 4096), CUDA_SUCCESS);
    ASSERT_EQ(BARE(cuMemAllocAsync)(&ordered, 4096, nullptr), CUDA_SUCCESS);
    ASSERT_EQ(BARE(cuMemHostAlloc)(&pinned, 4096, 0), CUDA_SUCCESS);
    EXPECT_EQ(SHIMMED(cuMemFree_v2)(plain), CUDA_SUCCESS);
    EXPECT_EQ(SHIMMED(cuMemFreeAsync)(ordered, nullptr), CUDA_SUCCESS);
    EXPECT_EQ(SHIMMED(cuMemFreeHost)(pinned), CUDA_SUCCESS);
  });
}

TEST(Lifetime, ThreadsThatStartTheShimTogetherAllSucceed) {
  in_child_process([] {
    open_driver();
    const auto init = look_up_bare<PFN_cuInit_v2000>(RTLD_DEFAULT, "cuInit");
    std::vector<std::thread> threads(8);
    for (auto& thread : threads) thread = std::thread([=] { EXPECT_EQ(init(0), CUDA_SUCCESS); });
    for (auto& thread : threads) thread.join();
  });
}

// Deadlocks if the other thread waits for the loader's lock while it holds one of the shim's.
TEST(Lifetime, ConstructorCanUseCudaWhileAnotherThreadStartsTheShim) {
  in_child_process([] {
    open_driver();
    static const auto init = look_up_bare<PFN_cuInit_v2000>(RTLD_DEFAULT, "cuInit");
    static std::atomic<bool> in_constructor = false;
    static std::atomic<long> starter_id = 0;
    std::thread starter([] {
      while (!in_constructor) std::this_thread::yield();
      starter_id = syscall(SYS_gettid);
      EXPECT_EQ(init(0), CUDA_SUCCESS);
    });
    plugin_constructor = [] {
      in_constructor = true;
      while (starter_id == 0 || !is_asleep(starter_id)) std::this_thread::yield();
      EXPECT_EQ(init(0), CUDA_SUCCESS);
    };
    ASSERT_NE(dlopen(CONSTRUCTOR_PLUGIN, RTLD_NOW), nullptr) << dlerror();
    starter.join();
  });
}

TEST(Lifetime, ChildForkedBeforeInitialisationGetsTheWholeShim) {
  in_child_process([] {
    setenv("POOLSHIM_EMULATE", "vgpu", 1);
    int version = 0;
    ASSERT_EQ(SHIMMED(cuDriverGetVersion)(&version), CUDA_SUCCESS);
    in_child_process([] {
      enter_context();
      EXPECT_TRUE(has_default_pool());
    });
  });
}

TEST(Lifetime, ChildForkedAfterInitialisationPassesEverythingThrough) {
  in_child_process([] {
    setenv("POOLSHIM_EMULATE", "vgpu", 1);
    enter_context();
    ASSERT_TRUE(has_default_pool());
    in_child_process([] { EXPECT_FALSE(has_default_pool()); });
    EXPECT_TRUE(has_default_pool());
  });
}

}  // namespace

extern "C" void in_plugin_constructor() { plugin_constructor(); }

}  // namespace poolshim::test
