#include "binding/scripted_driver.hpp"

#include <dlfcn.h>

#include <string_view>

Script script;

void* scripted_dlsym(void* handle, const char* symbol) {
  void* volatile address = dlsym(handle, symbol);  // A tail call would hide the caller.
  return address;
}

CUresult cuStreamSynchronize(CUstream stream) {
  script.stream = stream;
  if (script.while_synchronising != nullptr) script.while_synchronising();
  return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
  script.stream = stream;
  return pointer == 0x1234 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphInstantiateWithParams(CUgraphExec* /*executable*/, CUgraph /*graph*/,
                                      CUDA_GRAPH_INSTANTIATE_PARAMS* parameters) {
  if (parameters == nullptr) return CUDA_ERROR_INVALID_VALUE;
  script.stream = parameters->hUploadStream;
  parameters->result_out = CUDA_GRAPH_INSTANTIATE_INVALID_STRUCTURE;
  return CUDA_ERROR_NOT_PERMITTED;
}

CUresult cuGetProcAddress_v2(const char* name, void** function, int /*version*/,
                             cuuint64_t /*flags*/, CUdriverProcAddressQueryResult* /*status*/) {
  const bool known = std::string_view(name) == "cuStreamSynchronize" ||
                     std::string_view(name) == "cuMemAllocPitch";
  *function = known ? script.proc_address : nullptr;
  return known ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

// An ABI of some later driver.
extern "C" CUresult cuStreamSynchronize_v9() { return CUDA_SUCCESS; }
