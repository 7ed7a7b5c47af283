// Lookups over the scripted driver, whose answers are not the exports that the shim knows.
#include <gtest/gtest.h>

#include "binding/process.hpp"
#include "binding/scripted_driver.hpp"

namespace poolshim::test {
namespace {

void another_interposers_hook() {}

void* proc_address(const char* name, int version, cuuint64_t flags = 0) {
  void* address = nullptr;
  cuGetProcAddress_v2(name, &address, version, flags, nullptr);
  return address;
}

TEST(OddDriver, HiddenAddressIsMatchedByNameVersionAndFlags) {
  script.proc_address = reinterpret_cast<void*>(another_interposers_hook);
  EXPECT_EQ(proc_address("cuStreamSynchronize", 12000),
            look_up_bare(RTLD_DEFAULT, "cuStreamSynchronize"));
  EXPECT_EQ(
      proc_address("cuStreamSynchronize", 12000, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM),
      look_up_bare(RTLD_DEFAULT, "cuStreamSynchronize_ptsz"));
}

TEST(OddDriver, HiddenAddressForALaterToolkitIsNotGuessedAt) {
  script.proc_address = reinterpret_cast<void*>(another_interposers_hook);
  EXPECT_EQ(proc_address("cuStreamSynchronize", CUDA_VERSION + 10), script.proc_address);
}

TEST(OddDriver, UnknownAbiOfAHookedNamePassesThroughWithAWarning) {
  script.proc_address = dlsym(open_driver(), "cuStreamSynchronize_v9");
  ASSERT_NE(script.proc_address, nullptr);
  testing::internal::CaptureStderr();
  EXPECT_EQ(proc_address("cuStreamSynchronize", 12010), script.proc_address);
  const std::string warning = testing::internal::GetCapturedStderr();
  EXPECT_NE(warning.find("cuStreamSynchronize for CUDA version 12010"), std::string::npos)
      << warning;
}

TEST(OddDriver, CallThatTheTopTableLacksIsNotFound) {
  script.proc_address = reinterpret_cast<void*>(another_interposers_hook);
  void* address = nullptr;
  EXPECT_EQ(cuGetProcAddress_v2("cuMemAllocPitch", &address, 12000, 0, nullptr),
            CUDA_ERROR_NOT_FOUND);
  EXPECT_EQ(address, nullptr);
  EXPECT_EQ(dlsym(open_driver(), "cuMemAllocPitch_v2"), nullptr);
  EXPECT_NE(dlerror(), nullptr);
}

TEST(OddDriver, DriversOwnLookupsAreNeverSwapped) {
  void* own = look_up_bare(open_driver(), "cuStreamSynchronize");
  EXPECT_TRUE(is_in_shim(dlsym(open_driver(), "cuStreamSynchronize")));
  EXPECT_EQ(scripted_dlsym(open_driver(), "cuStreamSynchronize"), own);
  EXPECT_EQ(scripted_dlsym(RTLD_DEFAULT, "cuStreamSynchronize"), own);
}

}  // namespace
}  // namespace poolshim::test
