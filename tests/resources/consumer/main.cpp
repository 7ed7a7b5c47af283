// Has no CUDA header or library of its own, so the resources must load and start the driver.
#include <cstdlib>
#include <poolshim/memory_resource.hpp>
#include <vector>

int main() {
  poolshim::device_memory_pool device_pool(0);
  const poolshim::device_memory_resource device(device_pool);
  void* block = device.allocate(nullptr, 1000);

  poolshim::pinned_memory_pool pinned_pool;
  const std::vector<char, poolshim::host_allocator<char>> text(500, 'x', {pinned_pool, nullptr});

  const bool counted = device_pool.used_bytes() == 1000 && pinned_pool.used_bytes() == 500;
  device.deallocate(nullptr, block, 1000);
  return counted && text.back() == 'x' ? EXIT_SUCCESS : EXIT_FAILURE;
}
