// All of poolshim's memory resources. Link poolshim::poolshim; the preload is optional.
#pragma once

#include "poolshim/cuda_memory_resource.hpp"
#include "poolshim/device_memory_resource.hpp"
#include "poolshim/host_allocator.hpp"
#include "poolshim/pinned_memory_resource.hpp"
