// A GoogleTest fixture on the driver API, for the real driver and the simulator alike.
//
// Nothing here stops a test. A failed call is reported with its code and gives a null result, so
// one run shows every difference from what was expected.
#pragma once

#include <cuda.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <vector>

#define EXPECT_OK(call) EXPECT_EQ(call, CUDA_SUCCESS)

namespace contract {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;

// An allocator treats these two differently: the first is cached, the second gets an event.
inline constexpr std::size_t small_block = 1000;
inline constexpr std::size_t large_block = 8 * mib;

// Holds a stream back until it is opened or destroyed. After a few seconds a watchdog opens it and
// fails the test, so "this call does not wait for the stream" needs no assertion of its own.
class Gate {
 public:
  // `word` is pinned, zero, and outlives the stream's work.
  Gate(CUstream stream, std::uint32_t& word);
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate() { open(); }

  void open();

 private:
  std::promise<void> opened_;
  std::future<bool> timed_out_;
};

// Makes device 0's primary context current. On the simulator, any violation fails the test.
class DriverTest : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  // The fixture destroys these after the test, unless the test does so through destroy().
  CUstream new_stream(unsigned flags = CU_STREAM_NON_BLOCKING);
  CUmemoryPool new_pool(std::size_t max_size = 0);
  CUevent record(CUstream on);
  void destroy(CUstream doomed);
  void destroy(CUmemoryPool doomed);

  [[nodiscard]] std::unique_ptr<Gate> hold(CUstream held);

  // Resets the primary context and makes `stream` and `other_stream` anew.
  void reset_device();

  // Runs `work` to its end on a new thread, with the primary context current.
  void on_another_thread(const std::function<void()>& work) const;

  static constexpr CUdevice device = 0;
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  CUstream other_stream = nullptr;

 private:
  void enter_context();
  void forget_context_objects();

  std::vector<CUstream> streams_;
  std::vector<CUevent> events_;
  std::vector<CUmemoryPool> pools_;
  std::uint32_t* gate_words_ = nullptr;
  std::size_t gates_ = 0;
};

CUdeviceptr allocate(std::size_t bytes, CUstream stream);
CUdeviceptr allocate(std::size_t bytes, CUmemoryPool pool, CUstream stream);
void fill(CUdeviceptr block, std::size_t bytes, unsigned char value, CUstream stream);

// Reads the range in the stream's order, and waits for the stream.
testing::AssertionResult holds(CUdeviceptr block, std::size_t bytes, unsigned char value,
                               CUstream stream);

// Whether the stream's current pool gives a block that can be written, read back and freed.
testing::AssertionResult can_allocate(std::size_t bytes, CUstream stream);

// Gives the stream a moment to run, so that work which wrongly has no dependency overtakes the work
// behind a gate. Returns whether the stream finished.
bool let_run(CUstream stream);

// Polls for a few seconds.
bool eventually(const std::function<bool()>& condition);

// A context of the program's own on device 0. It becomes current.
CUcontext create_context();

CUmemLocation device_location(int ordinal = 0);
CUmemPoolProps pool_properties(std::size_t max_size = 0);
CUmemoryPool default_pool();
CUmemoryPool current_pool();
CUmemoryPool pool_of(CUdeviceptr block);

// For the attributes of 64 bits: the statistics and the release threshold.
std::uint64_t attribute(CUmemoryPool pool, CUmemPool_attribute which);
std::uint64_t used(CUmemoryPool pool);
std::uint64_t reserved(CUmemoryPool pool);
void set_release_threshold(CUmemoryPool pool, std::uint64_t bytes);

// A percentage of the memory that is free now, in whole MiB.
std::size_t share_of_card(std::size_t percent);

}  // namespace contract
