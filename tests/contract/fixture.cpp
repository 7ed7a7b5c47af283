#include "contract/fixture.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>

#include "sim/sim.hpp"

namespace contract {
namespace {

using namespace std::chrono_literals;

constexpr auto patience = 4s;
constexpr std::size_t max_gates = 64;

bool becomes_true(const std::function<bool()>& condition, std::chrono::milliseconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(100us);
  }
  return true;
}

// Drivers before CUDA 11.7 have only the first ABI, which takes the same arguments.
decltype(&cuStreamWaitValue32) find_wait_value() {
  void* address = dlsym(RTLD_DEFAULT, "cuStreamWaitValue32_v2");
  if (address == nullptr) address = dlsym(RTLD_DEFAULT, "cuStreamWaitValue32");
  return reinterpret_cast<decltype(&cuStreamWaitValue32)>(address);
}

}  // namespace

Gate::Gate(CUstream stream, std::uint32_t& word) {
  timed_out_ = std::async(std::launch::async, [&word, opened = opened_.get_future()] {
    const bool timed_out = opened.wait_for(patience) == std::future_status::timeout;
    std::atomic_ref(word).store(1);
    return timed_out;
  });
  static const auto wait_value = find_wait_value();
  EXPECT_OK(wait_value(stream, reinterpret_cast<CUdeviceptr>(&word), 1, CU_STREAM_WAIT_VALUE_GEQ));
}

void Gate::open() {
  if (!timed_out_.valid()) return;
  opened_.set_value();
  if (timed_out_.get()) ADD_FAILURE() << "a call waited for a stream that was held back";
}

void DriverTest::SetUp() {
  ASSERT_EQ(cuInit(0), CUDA_SUCCESS);
  enter_context();
}

void DriverTest::TearDown() {
  EXPECT_OK(cuCtxSetCurrent(context));
  EXPECT_OK(cuCtxSynchronize());
  for (CUmemoryPool pool : pools_) EXPECT_OK(cuMemPoolDestroy(pool));
  for (CUevent event : events_) EXPECT_OK(cuEventDestroy(event));
  for (CUstream each : streams_) EXPECT_OK(cuStreamDestroy(each));
  EXPECT_OK(cuMemFreeHost(gate_words_));
  if (!sim::present()) return;
  for (const std::string& violation : sim::take_violations()) ADD_FAILURE() << violation;
}

// The context is never released, because making one takes longer than most tests do.
void DriverTest::enter_context() {
  ASSERT_EQ(cuDevicePrimaryCtxRetain(&context, device), CUDA_SUCCESS);
  ASSERT_EQ(cuCtxSetCurrent(context), CUDA_SUCCESS);
  void* words = nullptr;
  ASSERT_EQ(cuMemHostAlloc(&words, max_gates * sizeof *gate_words_, CU_MEMHOSTALLOC_DEVICEMAP),
            CUDA_SUCCESS);
  gate_words_ = static_cast<std::uint32_t*>(words);
  std::fill_n(gate_words_, max_gates, 0);
  stream = new_stream();
  other_stream = new_stream();
}

void DriverTest::forget_context_objects() {
  streams_.clear();
  events_.clear();
  gate_words_ = nullptr;
  gates_ = 0;
}

void DriverTest::reset_device() {
  EXPECT_OK(cuDevicePrimaryCtxReset(device));
  forget_context_objects();
  enter_context();
}

CUstream DriverTest::new_stream(unsigned flags) {
  CUstream made = nullptr;
  EXPECT_OK(cuStreamCreate(&made, flags));
  if (made) streams_.push_back(made);
  return made;
}

CUmemoryPool DriverTest::new_pool(std::size_t max_size) {
  const CUmemPoolProps properties = pool_properties(max_size);
  CUmemoryPool pool = nullptr;
  EXPECT_OK(cuMemPoolCreate(&pool, &properties));
  if (pool) pools_.push_back(pool);
  return pool;
}

CUevent DriverTest::record(CUstream on) {
  CUevent event = nullptr;
  EXPECT_OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  EXPECT_OK(cuEventRecord(event, on));
  if (event) events_.push_back(event);
  return event;
}

void DriverTest::destroy(CUstream doomed) {
  std::erase(streams_, doomed);
  EXPECT_OK(cuStreamDestroy(doomed));
}

void DriverTest::destroy(CUmemoryPool doomed) {
  std::erase(pools_, doomed);
  EXPECT_OK(cuMemPoolDestroy(doomed));
}

std::unique_ptr<Gate> DriverTest::hold(CUstream held) {
  if (gates_ == max_gates) throw std::length_error("too many gates in one test");
  return std::make_unique<Gate>(held, gate_words_[gates_++]);
}

void DriverTest::on_another_thread(const std::function<void()>& work) const {
  std::thread([&] {
    EXPECT_OK(cuCtxSetCurrent(context));
    work();
  }).join();
}

CUdeviceptr allocate(std::size_t bytes, CUstream stream) {
  CUdeviceptr block = 0;
  EXPECT_OK(cuMemAllocAsync(&block, bytes, stream)) << bytes << " bytes";
  return block;
}

CUdeviceptr allocate(std::size_t bytes, CUmemoryPool pool, CUstream stream) {
  CUdeviceptr block = 0;
  EXPECT_OK(cuMemAllocFromPoolAsync(&block, bytes, pool, stream)) << bytes << " bytes";
  return block;
}

void fill(CUdeviceptr block, std::size_t bytes, unsigned char value, CUstream stream) {
  EXPECT_OK(cuMemsetD8Async(block, value, bytes, stream));
}

testing::AssertionResult holds(CUdeviceptr block, std::size_t bytes, unsigned char value,
                               CUstream stream) {
  std::string seen(bytes, static_cast<char>(~value));
  CUresult result = cuMemcpyDtoHAsync(seen.data(), block, bytes, stream);
  if (result == CUDA_SUCCESS) result = cuStreamSynchronize(stream);
  if (result != CUDA_SUCCESS) return testing::AssertionFailure() << "reading returned " << result;

  const std::string expected(bytes, static_cast<char>(value));
  if (seen == expected) return testing::AssertionSuccess();
  const std::size_t offset = seen.find_first_not_of(expected.front());
  return testing::AssertionFailure()
         << "byte " << offset << " of " << bytes << " is " << (seen[offset] & 0xff);
}

testing::AssertionResult can_allocate(std::size_t bytes, CUstream stream) {
  const CUdeviceptr block = allocate(bytes, stream);
  fill(block, bytes, 0xa5, stream);
  testing::AssertionResult result = holds(block, bytes, 0xa5, stream);
  EXPECT_OK(cuMemFreeAsync(block, stream));
  return result;
}

bool let_run(CUstream stream) {
  return becomes_true([stream] { return cuStreamQuery(stream) == CUDA_SUCCESS; }, 20ms);
}

bool eventually(const std::function<bool()>& condition) {
  return becomes_true(condition, patience);
}

CUcontext create_context() {
  CUcontext created = nullptr;
#if CUDA_VERSION >= 13000
  EXPECT_OK(cuCtxCreate(&created, nullptr, 0, 0));
#else
  EXPECT_OK(cuCtxCreate(&created, 0, 0));
#endif
  return created;
}

CUmemLocation device_location(int ordinal) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = ordinal;
  return location;
}

CUmemPoolProps pool_properties(std::size_t max_size) {
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = device_location();
  properties.maxSize = max_size;
  return properties;
}

CUmemoryPool default_pool() {
  CUmemoryPool pool = nullptr;
  EXPECT_OK(cuDeviceGetDefaultMemPool(&pool, 0));
  return pool;
}

CUmemoryPool current_pool() {
  CUmemoryPool pool = nullptr;
  EXPECT_OK(cuDeviceGetMemPool(&pool, 0));
  return pool;
}

CUmemoryPool pool_of(CUdeviceptr block) {
  CUmemoryPool pool = nullptr;
  EXPECT_OK(cuPointerGetAttribute(&pool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, block));
  return pool;
}

std::uint64_t attribute(CUmemoryPool pool, CUmemPool_attribute which) {
  std::uint64_t value = 0xdeadbeef;
  EXPECT_OK(cuMemPoolGetAttribute(pool, which, &value)) << "attribute " << which;
  return value;
}

std::uint64_t used(CUmemoryPool pool) { return attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT); }

std::uint64_t reserved(CUmemoryPool pool) {
  return attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
}

void set_release_threshold(CUmemoryPool pool, std::uint64_t bytes) {
  EXPECT_OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &bytes));
}

std::size_t share_of_card(std::size_t percent) {
  std::size_t free_bytes = 0;
  std::size_t total_bytes = 0;
  EXPECT_OK(cuMemGetInfo(&free_bytes, &total_bytes));
  return free_bytes / mib * percent / 100 * mib;
}

}  // namespace contract
