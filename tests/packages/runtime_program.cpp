// Uses stream-ordered allocation as CUDA 11.2 first offered it, and checks the results. It has no
// device code, so that any compiler can link it against any runtime.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace {

constexpr int rounds = 16;
constexpr std::size_t bytes = 1 << 20;

void check(cudaError_t error, const char* call) {
  if (error == cudaSuccess) return;
  std::printf("%s failed with %s\n", call, cudaGetErrorName(error));
  std::exit(EXIT_FAILURE);
}

#define CHECK(function, ...) check(function(__VA_ARGS__), #function)

cudaMemPool_t make_pool() {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  cudaMemPool_t pool = nullptr;
  CHECK(cudaMemPoolCreate, &pool, &properties);
  std::uint64_t threshold = UINT64_MAX;
  CHECK(cudaMemPoolSetAttribute, pool, cudaMemPoolAttrReleaseThreshold, &threshold);
  return pool;
}

// Round N leaves the value N + 1 in the Nth part of `results`. Its block is filled on one stream,
// then read and freed on another. With no pool it comes from the device's own.
void run_rounds(cudaMemPool_t pool, unsigned char* results) {
  cudaStream_t producer = nullptr;
  cudaStream_t consumer = nullptr;
  cudaEvent_t filled = nullptr;
  CHECK(cudaStreamCreateWithFlags, &producer, cudaStreamNonBlocking);
  CHECK(cudaStreamCreateWithFlags, &consumer, cudaStreamNonBlocking);
  CHECK(cudaEventCreateWithFlags, &filled, cudaEventDisableTiming);
  for (int round = 0; round < rounds; ++round) {
    void* block = nullptr;
    if (pool == nullptr) {
      CHECK(cudaMallocAsync, &block, bytes, producer);
    } else {
      CHECK(cudaMallocFromPoolAsync, &block, bytes, pool, producer);
    }
    CHECK(cudaMemsetAsync, block, round + 1, bytes, producer);
    CHECK(cudaEventRecord, filled, producer);
    CHECK(cudaStreamWaitEvent, consumer, filled, 0);
    CHECK(cudaMemcpyAsync, results + round * bytes, block, bytes, cudaMemcpyDeviceToHost, consumer);
    CHECK(cudaFreeAsync, block, consumer);
  }
  CHECK(cudaStreamSynchronize, consumer);
}

void check_rounds(cudaMemPool_t pool) {
  void* pinned = nullptr;
  CHECK(cudaMallocHost, &pinned, rounds * bytes);
  auto* results = static_cast<unsigned char*>(pinned);
  std::fill_n(results, rounds * bytes, 0);
  run_rounds(pool, results);
  for (int round = 0; round < rounds; ++round) {
    const unsigned char* part = results + round * bytes;
    if (std::any_of(part, part + bytes, [round](int value) { return value != round + 1; })) {
      std::printf("round %d gave wrong results\n", round);
      std::exit(EXIT_FAILURE);
    }
  }
  CHECK(cudaFreeHost, pinned);
}

}  // namespace

int main() {
  int version = 0;
  CHECK(cudaRuntimeGetVersion, &version);
  std::printf("runtime %d.%d: ", version / 1000, version % 1000 / 10);

  check_rounds(nullptr);
  cudaMemPool_t pool = make_pool();
  check_rounds(pool);
  CHECK(cudaMemPoolTrimTo, pool, 0);
  CHECK(cudaMemPoolDestroy, pool);
  std::puts("all results are right");
}
