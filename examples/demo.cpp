// What scripts/demo runs: an ordinary driver-API program that knows nothing of poolshim. Each
// round fills a stream-ordered block on one stream, then reads and frees it on another.
#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>

namespace {

constexpr int no_device_status = 77;
constexpr unsigned int rounds = 8;
constexpr std::size_t words = 256 << 10;
constexpr std::size_t bytes = words * sizeof(unsigned int);

void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* name = "an unknown error";
  cuGetErrorName(result, &name);
  std::fprintf(stderr, "demo: %s failed with %s (%d)\n", call, name, result);
  std::exit(EXIT_FAILURE);
}

#define CHECK(function, ...) check(function(__VA_ARGS__), #function)

void enter_context(CUdevice device) {
  std::array<char, 256> name{};
  CHECK(cuDeviceGetName, name.data(), name.size(), device);
  std::fprintf(stderr, "demo: running on %s\n", name.data());
  CUcontext context = nullptr;
  CHECK(cuDevicePrimaryCtxRetain, &context, device);
  CHECK(cuCtxSetCurrent, context);
}

// Round N leaves the value N in the Nth part of `results`.
void run_rounds(unsigned int* results) {
  CUstream producer = nullptr;
  CUstream consumer = nullptr;
  CUevent filled = nullptr;
  CHECK(cuStreamCreate, &producer, CU_STREAM_NON_BLOCKING);
  CHECK(cuStreamCreate, &consumer, CU_STREAM_NON_BLOCKING);
  CHECK(cuEventCreate, &filled, CU_EVENT_DISABLE_TIMING);
  for (unsigned int round = 0; round < rounds; ++round) {
    CUdeviceptr block = 0;
    CHECK(cuMemAllocAsync, &block, bytes, producer);
    CHECK(cuMemsetD32Async, block, round, words, producer);
    CHECK(cuEventRecord, filled, producer);
    CHECK(cuStreamWaitEvent, consumer, filled, 0);
    CHECK(cuMemcpyDtoHAsync, results + round * words, block, bytes, consumer);
    CHECK(cuMemFreeAsync, block, consumer);
  }
  CHECK(cuStreamSynchronize, consumer);
}

}  // namespace

int main() {
  CUdevice device = 0;
  if (cuInit(0) != CUDA_SUCCESS || cuDeviceGet(&device, 0) != CUDA_SUCCESS) {
    std::fputs("demo: there is no CUDA device\n", stderr);
    return no_device_status;
  }
  enter_context(device);

  void* pinned = nullptr;
  CHECK(cuMemAllocHost, &pinned, rounds * bytes);
  auto* results = static_cast<unsigned int*>(pinned);
  run_rounds(results);
  for (unsigned int round = 0; round < rounds; ++round) {
    const unsigned int* part = results + round * words;
    if (std::any_of(part, part + words, [round](unsigned int word) { return word != round; })) {
      std::fprintf(stderr, "demo: round %u gave wrong results\n", round);
      return EXIT_FAILURE;
    }
  }
  CHECK(cuMemFreeHost, pinned);
  std::fprintf(stderr, "demo: %u blocks passed between two streams; all results are right\n",
               rounds);
}
