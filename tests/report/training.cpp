// Allocates as a training loop does, so that its log has something to show. The second rank leaks
// a block, and every rank asks once for more memory than there is.
#include <cuda.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

constexpr std::size_t mebibyte = 1 << 20;

void check(CUresult result) {
  if (result == CUDA_SUCCESS) return;
  std::fprintf(stderr, "training: a call failed with %d\n", result);
  std::exit(EXIT_FAILURE);
}

int mpi_rank() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMI_RANK"}) {
    if (const char* value = std::getenv(name)) return std::atoi(value);
  }
  return 0;
}

CUdeviceptr allocate(std::size_t bytes, CUstream stream) {
  CUdeviceptr block = 0;
  check(cuMemAllocAsync(&block, bytes, stream));
  return block;
}

void run_step(std::size_t batch, CUstream stream) {
  constexpr int layers = 10;
  const auto compute = [] { std::this_thread::sleep_for(std::chrono::milliseconds(3)); };
  std::vector<CUdeviceptr> activations;
  for (int layer = 0; layer < layers; ++layer) {
    activations.push_back(allocate(batch * mebibyte >> layer % 3, stream));
    const CUdeviceptr scratch = allocate(batch * 16384 << layer % 4, stream);
    compute();
    check(cuMemFreeAsync(scratch, stream));
  }
  for (; !activations.empty(); activations.pop_back()) {
    compute();
    check(cuMemFreeAsync(activations.back(), stream));
  }
}

}  // namespace

int main() {
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  void* input = nullptr;
  check(cuInit(0));
  check(cuDevicePrimaryCtxRetain(&context, 0));
  check(cuCtxSetCurrent(context));
  check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  check(cuMemAllocHost(&input, 4 * mebibyte));

  const int rank = mpi_rank();
  const CUdeviceptr weights = allocate((rank + 1) * 16 * mebibyte, stream);
  if (rank == 1) allocate(3 * mebibyte, stream);
  for (const std::size_t batch : {2, 2, 4, 3, 2}) run_step(batch, stream);
  CUdeviceptr too_large = 0;
  if (cuMemAlloc(&too_large, mebibyte << 20) != CUDA_ERROR_OUT_OF_MEMORY) return EXIT_FAILURE;

  check(cuMemFreeAsync(weights, stream));
  check(cuStreamSynchronize(stream));
  check(cuMemFreeHost(input));
}
