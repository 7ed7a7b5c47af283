// Pinned blocks and host pools, for tests on the driver API.
#pragma once

#include <cstring>
#include <string>

#include "contract/fixture.hpp"
#include "sim/sim.hpp"

namespace contract {

inline constexpr std::size_t page_size = 4096;
inline constexpr CUmemLocation generic_host{CU_MEM_LOCATION_TYPE_HOST, 0};
inline constexpr CUmemLocation numa_host{CU_MEM_LOCATION_TYPE_HOST_NUMA, 0};

inline CUdeviceptr as_address(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}
inline char* as_pointer(CUdeviceptr address) { return reinterpret_cast<char*>(address); }

inline char* pin(std::size_t bytes, unsigned flags = 0) {
  void* block = nullptr;
  EXPECT_OK(cuMemHostAlloc(&block, bytes, flags)) << bytes << " bytes";
  return static_cast<char*>(block);
}

// Returns where the block was.
inline char* pin_and_free(std::size_t bytes, unsigned flags = 0) {
  char* const block = pin(bytes, flags);
  EXPECT_OK(cuMemFreeHost(block));
  return block;
}

// On the simulator, it is a violation if a stream may still touch the block.
inline void write_on_cpu(void* block, std::size_t bytes, unsigned char value) {
  if (block == nullptr) return;
  if (sim::present()) sim::host_touch(block, bytes);
  std::memset(block, value, bytes);
}

inline bool is_all(const void* block, std::size_t bytes, unsigned char value) {
  const std::string expected(bytes, static_cast<char>(value));
  return block != nullptr && std::memcmp(block, expected.data(), bytes) == 0;
}

inline std::uint64_t pointer_attribute(CUdeviceptr address, CUpointer_attribute which) {
  std::uint64_t value = 0;
  EXPECT_OK(cuPointerGetAttribute(&value, which, address)) << "attribute " << which;
  return value;
}

inline CUmemPoolProps host_pool_properties(CUmemLocation location, std::size_t max_size = 0) {
  CUmemPoolProps properties = pool_properties(max_size);
  properties.location = location;
  return properties;
}

inline CUmemoryPool create_host_pool(CUmemLocation location = generic_host,
                                     std::size_t max_size = 0) {
  const CUmemPoolProps properties = host_pool_properties(location, max_size);
  CUmemoryPool pool = nullptr;
  EXPECT_OK(cuMemPoolCreate(&pool, &properties));
  return pool;
}

inline CUresult set_pool_access(CUmemoryPool pool, CUmemLocation from, CUmemAccess_flags flags) {
  const CUmemAccessDesc access{from, flags};
  return cuMemPoolSetAccess(pool, &access, 1);
}

// Memory from cuMemAlloc, for a scope.
struct DeviceBuffer {
  explicit DeviceBuffer(std::size_t bytes) { EXPECT_OK(cuMemAlloc(&address, bytes)); }
  DeviceBuffer(const DeviceBuffer&) = delete;
  DeviceBuffer& operator=(const DeviceBuffer&) = delete;
  ~DeviceBuffer() { EXPECT_OK(cuMemFree(address)); }

  CUdeviceptr address = 0;
};

// Captures `work`, and runs the graph to its end if the capture stayed valid. Returns its code.
inline CUresult capture_and_run(CUstream stream, CUstreamCaptureMode mode,
                                const std::function<void()>& work) {
  EXPECT_OK(cuStreamBeginCapture(stream, mode));
  work();
  CUgraph graph = nullptr;
  if (const CUresult result = cuStreamEndCapture(stream, &graph)) return result;
  CUgraphExec executable = nullptr;
  EXPECT_OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
  EXPECT_OK(cuGraphLaunch(executable, stream));
  EXPECT_OK(cuStreamSynchronize(stream));
  EXPECT_OK(cuGraphExecDestroy(executable));
  EXPECT_OK(cuGraphDestroy(graph));
  return CUDA_SUCCESS;
}

// After this, the driver's next cuMemAlloc that runs out of memory waits for the device.
inline void run_and_destroy_a_graph(CUstream stream) {
  const DeviceBuffer buffer(mib);  // A very small memset leaves nothing behind.
  EXPECT_OK(capture_and_run(stream, CU_STREAM_CAPTURE_MODE_GLOBAL,
                            [&] { fill(buffer.address, mib, 1, stream); }));
}

// Runs `call` while another thread opens the gate a moment later. Says whether it returned only
// after that.
inline bool waits_for(Gate& gate, const std::function<void()>& call) {
  std::promise<void> returned;
  auto waited = std::async(std::launch::async, [&gate, early = returned.get_future()] {
    const bool timed_out =
        early.wait_for(std::chrono::milliseconds(15)) == std::future_status::timeout;
    gate.open();
    return timed_out;
  });
  call();
  returned.set_value();
  return waited.get();
}

}  // namespace contract
