// What to do about each way in which a probe can fail.
#pragma once

#include <string_view>

#include "driver/cuda_api.hpp"

namespace poolshim::cli {

inline constexpr std::string_view advice_on_no_driver =
    "poolshim needs NVIDIA's driver and a GPU, even to emulate an older one. If nvidia-smi works, "
    "add the folder of libcuda.so.1 to LD_LIBRARY_PATH. Start a container with --gpus all. With "
    "no GPU, scripts/demo in the source tree runs on a simulated driver.";

inline constexpr std::string_view advice_on_hang =
    "See whether nvidia-smi answers, and look for Xid errors in dmesg. If the machine is only "
    "slow to start CUDA, raise --timeout.";

inline constexpr std::string_view advice_on_crash =
    "Try again with --mode off. If the crash stays, the driver or another preloaded library is at "
    "fault; if not, please report it with this output.";

inline constexpr std::string_view advice_on_no_shim =
    "Check that the library is whole, built for this machine, and on a file system that is not "
    "mounted noexec.";

constexpr std::string_view advice_on(CUresult result) {
  switch (result) {
    case CUDA_ERROR_NO_DEVICE:
      return "Check that nvidia-smi lists a GPU and that CUDA_VISIBLE_DEVICES does not hide it. "
             "Start a container with --gpus all, and a Slurm job with --gpus.";
    case CUDA_ERROR_STUB_LIBRARY:
      return "This is the toolkit's stub, which is only for linking. Take its stubs folder out of "
             "LD_LIBRARY_PATH.";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
    case CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE:
      return "This libcuda.so.1 does not match the kernel's module. Reboot if the driver was "
             "upgraded, or take the cuda-compat folder out of the library path.";
    case CUDA_ERROR_OUT_OF_MEMORY:
      return "CUDA reserves much address space as it starts. Check ulimit -v, and the memory in "
             "use in nvidia-smi.";
    default: return "See whether nvidia-smi works, and look for Xid errors in dmesg.";
  }
}

}  // namespace poolshim::cli
