// A program for emulated cards, which the tests build for several sets of architectures.
//
//   cards calls    prints the result of each way of using a kernel, and fails if one does
//   cards branch   adds up a warp's values, with a mistake in the branch for GPUs before Ampere
//   cards features prints whether the device says that it has each feature, and what using it gives
#include <string_view>

#include "program.cuh"

namespace {

constexpr int warp_size = 32;

__device__ int variable;

__global__ void mark() { variable = 1; }

__global__ void add_up(int* sum) {
#if __CUDA_ARCH__ >= 800
  *sum = __reduce_add_sync(~0U, 1);
#else
  int value = 1;
  for (int step = warp_size / 2; step > 1; step /= 2) value += __shfl_xor_sync(~0U, value, step);
  *sum = value;
#endif
}

bool all_succeeded = true;

void report(const char* use, cudaError_t result) {
  std::printf("%s: %d\n", use, result);
  all_succeeded = all_succeeded && result == cudaSuccess;
  cudaGetLastError();
}

void use_in_graphs(void* kernel) {
  cudaGraph_t graph = nullptr;
  cudaGraphNode_t node = nullptr;
  const cudaKernelNodeParams params{kernel, 1, 1, 0, nullptr, nullptr};
  CHECK(cudaGraphCreate(&graph, 0));
  report("node", cudaGraphAddKernelNode(&node, graph, nullptr, 0, &params));

  const cudaStream_t stream = new_stream();
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  report("captured launch", cudaLaunchKernel(kernel, 1, 1, nullptr, 0, stream));
  report("end of capture", cudaStreamEndCapture(stream, &graph));
}

bool use_in_every_way() {
  auto* const kernel = reinterpret_cast<void*>(mark);
  cudaFuncAttributes attributes{};
  cudaLaunchConfig_t config{};
  config.gridDim = config.blockDim = 1;
  int number = 0;
  report("launch", cudaLaunchKernel(kernel, 1, 1, nullptr, 0, nullptr));
  report("extended launch", cudaLaunchKernelExC(&config, kernel, nullptr));
  report("get attributes", cudaFuncGetAttributes(&attributes, kernel));
  report("set attribute",
         cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 1024));
  report("occupancy", cudaOccupancyMaxActiveBlocksPerMultiprocessor(&number, kernel, 1, 0));
  report("variable", cudaMemcpyFromSymbol(&number, variable, sizeof number));
  use_in_graphs(kernel);
  report("synchronise", cudaDeviceSynchronize());
  return all_succeeded;
}

void try_feature(const char* name, cudaDeviceAttr attribute, int least, cudaError_t result) {
  int value = 0;
  cudaGetLastError();
  CHECK(cudaDeviceGetAttribute(&value, attribute, 0));
  CHECK(cudaDeviceSynchronize());
  std::printf("%s %s %d\n", name, value >= least ? "yes" : "no", result);
}

cudaError_t launch_with(cudaLaunchAttribute* attribute, int shared_bytes = 0) {
  const cudaLaunchConfig_t config{2,       1,         static_cast<std::size_t>(shared_bytes),
                                  nullptr, attribute, attribute != nullptr ? 1U : 0U};
  return cudaLaunchKernelEx(&config, mark);
}

void try_features() {
  constexpr int shared_bytes = 80 << 10;
  cudaFuncSetAttribute(mark, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  try_feature("shared", cudaDevAttrMaxSharedMemoryPerBlockOptin, shared_bytes,
              launch_with(nullptr, shared_bytes));

  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeCooperative;
  attribute.val.cooperative = 1;
  try_feature("cooperative", cudaDevAttrCooperativeLaunch, 1, launch_with(&attribute));

  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {2, 1, 1};
  try_feature("cluster", cudaDevAttrClusterLaunch, 1, launch_with(&attribute));

  void* block = nullptr;
  CHECK(cudaMalloc(&block, 4096));
  attribute.id = cudaLaunchAttributeAccessPolicyWindow;
  attribute.val.accessPolicyWindow = {block, 4096, 1, cudaAccessPropertyPersisting,
                                      cudaAccessPropertyStreaming};
  try_feature("window", cudaDevAttrMaxAccessPolicyWindowSize, 1, launch_with(&attribute));

  try_feature("managed", cudaDevAttrManagedMemory, 1, cudaMallocManaged(&block, 4096));
}

bool sum_is_right() {
  int* sum = nullptr;
  CHECK(cudaMallocHost(&sum, sizeof *sum));
  add_up<<<1, warp_size>>>(sum);
  CHECK(cudaGetLastError());
  CHECK(cudaDeviceSynchronize());
  std::printf("sum %d\n", *sum);
  return *sum == warp_size;
}

}  // namespace

int main(int count, char** arguments) {
  const std::string_view mode = count > 1 ? arguments[1] : "calls";
  if (mode == "features") {
    try_features();
    return EXIT_SUCCESS;
  }
  return (mode == "branch" ? sum_is_right() : use_in_every_way()) ? EXIT_SUCCESS : EXIT_FAILURE;
}
