// Runs in mode `off` over the scripted driver, so that only the forwarders are in between.
#include <gtest/gtest.h>
#include <pthread.h>

#include <new>
#include <stdexcept>

#include "binding/process.hpp"
#include "binding/scripted_driver.hpp"

namespace poolshim::test {
namespace {

class Forwarding : public testing::Test {
 protected:
  void TearDown() override { script = {}; }

  template <typename Function>
  static Function exported(const char* symbol) {
    return look_up_bare<Function>(RTLD_DEFAULT, symbol);
  }

  int some_object_ = 0;
  CUstream stream_ = reinterpret_cast<CUstream>(&some_object_);
};

TEST_F(Forwarding, LegacyEntryPointLeavesTheNullStreamAlone) {
  script.stream = stream_;
  EXPECT_EQ(cuMemFreeAsync(0x1234, nullptr), CUDA_SUCCESS);
  EXPECT_EQ(script.stream, nullptr);
}

TEST_F(Forwarding, PerThreadTwinChangesOnlyTheNullStream) {
  const auto free_async = exported<PFN_cuMemFreeAsync_v11020>("cuMemFreeAsync_ptsz");
  EXPECT_EQ(free_async(0x1234, nullptr), CUDA_SUCCESS);
  EXPECT_EQ(script.stream, CU_STREAM_PER_THREAD);
  for (CUstream stream : {stream_, CU_STREAM_LEGACY}) {
    EXPECT_EQ(free_async(0, stream), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(script.stream, stream);
  }
}

TEST_F(Forwarding, PerThreadInstantiationUploadsOnThePerThreadStreamAndReportsBack) {
  const auto instantiate =
      exported<PFN_cuGraphInstantiateWithParams_v12000>("cuGraphInstantiateWithParams_ptsz");
  CUDA_GRAPH_INSTANTIATE_PARAMS parameters{};
  parameters.flags = CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD;
  EXPECT_EQ(instantiate(nullptr, nullptr, &parameters), CUDA_ERROR_NOT_PERMITTED);
  EXPECT_EQ(script.stream, CU_STREAM_PER_THREAD);
  EXPECT_EQ(parameters.hUploadStream, nullptr);
  EXPECT_EQ(parameters.result_out, CUDA_GRAPH_INSTANTIATE_INVALID_STRUCTURE);
  EXPECT_EQ(instantiate(nullptr, nullptr, nullptr), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Forwarding, CallThatTheDriverLacksIsNotSupported) {
  EXPECT_EQ(exported<PFN_cuMemFreeHost_v2000>("cuMemFreeHost")(nullptr), CUDA_ERROR_NOT_SUPPORTED);
  void* address = nullptr;
  EXPECT_EQ(exported<PFN_cuGetProcAddress_v11030>("cuGetProcAddress")("cuInit", &address, 2000, 0),
            CUDA_ERROR_NOT_SUPPORTED);
}

TEST_F(Forwarding, ExceptionBecomesAnErrorCode) {
  script.while_synchronising = [] { throw std::bad_alloc(); };
  EXPECT_EQ(cuStreamSynchronize(nullptr), CUDA_ERROR_OUT_OF_MEMORY);
  script.while_synchronising = [] { throw std::runtime_error("anything else"); };
  EXPECT_EQ(cuStreamSynchronize(nullptr), CUDA_ERROR_UNKNOWN);
}

TEST_F(Forwarding, ThreadThatIsEndedInsideACallUnwindsThroughIt) {
  script.while_synchronising = [] { pthread_exit(&script); };
  const auto synchronise = [](void* /*argument*/) -> void* {
    cuStreamSynchronize(nullptr);
    return nullptr;
  };
  pthread_t thread{};
  ASSERT_EQ(pthread_create(&thread, nullptr, synchronise, nullptr), 0);
  void* exit_value = nullptr;
  ASSERT_EQ(pthread_join(thread, &exit_value), 0);
  EXPECT_EQ(exit_value, &script);
}

}  // namespace
}  // namespace poolshim::test
