// What programs do with pinned memory, host pools and copies. The argument names one case, which
// prints what it saw, or fails at the first unexpected error.
#include <spawn.h>
#include <sys/wait.h>
#include <thrust/copy.h>
#include <thrust/device_malloc_allocator.h>
#include <thrust/device_vector.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "program.cuh"

constexpr std::size_t mib = 1 << 20;

__global__ void wait_for(const volatile int* open, unsigned milliseconds) {
  for (const auto start = nanoseconds();
       !*open && nanoseconds() - start < milliseconds * 1'000'000ULL;) {
  }
}

// A kernel that runs until the CPU opens it, or its time is up.
class Blocker {
 public:
  // A kernel is loaded at its first launch, and that waits for the device.
  Blocker() {
    CHECK(cudaMallocHost(&open_, sizeof *open_));
    start(0);
    CHECK(cudaStreamSynchronize(stream));
  }

  void start(unsigned milliseconds) {
    *open_ = 0;
    wait_for<<<1, 1, 0, stream>>>(open_, milliseconds);
    CHECK(cudaGetLastError());
  }

  void finish() {
    *static_cast<volatile int*>(open_) = 1;
    CHECK(cudaStreamSynchronize(stream));
  }

  cudaStream_t stream = new_stream();

 private:
  int* open_ = nullptr;
};

char* on_device(std::size_t bytes) {
  char* block = nullptr;
  CHECK(cudaMalloc(&block, bytes));
  return block;
}

char* pinned(std::size_t bytes, char value) {
  char* block = nullptr;
  CHECK(cudaMallocHost(&block, bytes));
  std::memset(block, value, bytes);
  return block;
}

cudaMemPool_t host_pool() {
  static cudaMemPool_t pool = nullptr;
  if (pool != nullptr) return pool;
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeHost;
  CHECK(cudaMemPoolCreate(&pool, &properties));
  const cudaMemAccessDesc access{{cudaMemLocationTypeDevice, 0}, cudaMemAccessFlagsProtReadWrite};
  CHECK(cudaMemPoolSetAccess(pool, &access, 1));
  return pool;
}

char* pooled(std::size_t bytes, cudaStream_t stream) {
  char* block = nullptr;
  CHECK(cudaMallocFromPoolAsync(&block, bytes, host_pool(), stream));
  return block;
}

void report(const void* block, std::size_t bytes, char value) {
  std::string seen(bytes, '\0');
  CHECK(cudaMemcpy(seen.data(), block, bytes, cudaMemcpyDefault));
  std::puts(seen == std::string(bytes, value) ? "right" : "wrong");
}

template <cudaMemcpyKind Kind>
void copy_from_host_pool() {
  char* const target = on_device(mib);
  cudaStream_t stream = new_stream();
  for (char value = 1; value <= 3; ++value) {
    char* const source = pooled(mib, stream);
    CHECK(cudaStreamSynchronize(stream));
    std::memset(source, value, mib);
    CHECK(cudaMemcpyAsync(target, source, mib, Kind, stream));
    CHECK(cudaFreeAsync(source, stream));
  }
  CHECK(cudaStreamSynchronize(stream));
  report(target, mib, 3);
}

struct HostPoolAllocator : thrust::device_malloc_allocator<char> {
  template <class>
  struct rebind {
    using other = HostPoolAllocator;
  };
  pointer allocate(size_type count) { return pointer(pooled(count, nullptr)); }
  void deallocate(pointer block, size_type) noexcept { CHECK(cudaFreeAsync(block.get(), nullptr)); }
};

void thrust_vector_in_host_pool() {
  const thrust::device_vector<char, HostPoolAllocator> source(mib, 7);
  thrust::device_vector<char> target(mib, 0);
  try {
    thrust::copy(source.begin(), source.end(), target.begin());
  } catch (const thrust::system_error& error) {
    CHECK(static_cast<cudaError_t>(error.code().value()));
  }
  report(target.data().get(), mib, 7);
}

void pageable_as_device() {
  std::string source(4096, 1);
  std::string target(4096, 2);
  for (int repeat = 0; repeat < 3; ++repeat) {
    std::printf("%d\n", cudaMemcpy(&target[repeat], &source[repeat], 64, cudaMemcpyDeviceToHost));
  }
}

// For a limit of 96 MiB.
void pin_up_to_a_limit() {
  CHECK(cudaFreeHost(pinned(48 * mib, 1)));
  CHECK(cudaFreeHost(pinned(64 * mib, 2)));
  void* block = nullptr;
  std::printf("%d\n", cudaMallocHost(&block, 128 * mib));
}

void free_while_a_kernel_waits() {
  Blocker blocker;
  char* const block = pinned(mib, 0);
  blocker.start(2000);
  CHECK(cudaFreeHost(block));
  std::puts(cudaStreamQuery(blocker.stream) == cudaErrorNotReady ? "returned" : "waited");
  blocker.finish();
}

void overwrite_after_pinned_free() {
  Blocker blocker;
  for (const std::size_t bytes : {mib, 32 * mib}) {
    char* const target = on_device(bytes);
    char* const source = pinned(bytes, 1);
    blocker.start(100);
    CHECK(cudaMemcpyAsync(target, source, bytes, cudaMemcpyHostToDevice, blocker.stream));
    CHECK(cudaFreeHost(source));
    pinned(bytes, 2);
    blocker.finish();
    report(target, bytes, 1);
  }
}

void overwrite_after_pool_free() {
  Blocker blocker;
  char* const target = on_device(mib);
  char* const source = pooled(mib, blocker.stream);
  std::memset(source, 1, mib);
  blocker.start(2000);
  CHECK(cudaMemcpyAsync(target, source, mib, cudaMemcpyHostToDevice, blocker.stream));
  CHECK(cudaFreeAsync(source, blocker.stream));
  std::memset(pooled(mib, blocker.stream), 2, mib);
  blocker.finish();
  report(target, mib, 1);
}

// Checkpoint writers and data loaders read pinned memory in a forked child.
void fork_with_pinned_memory() {
  constexpr std::size_t bytes = 32 * mib;
  char* const target = on_device(bytes);
  char* const block = pinned(bytes, 1);
  const pid_t child = fork();
  if (child == 0) _exit(block[bytes - 1]++);
  int status = 0;
  waitpid(child, &status, 0);
  std::printf("the child read %d, and left %d\n", WIFEXITED(status) ? WEXITSTATUS(status) : -1,
              block[bytes - 1]);
  std::memset(block, 3, bytes);
  CHECK(cudaMemcpy(target, block, bytes, cudaMemcpyHostToDevice));
  report(target, bytes, 3);
}

constexpr std::array<std::size_t, 2> shared_sizes{5000, 3 * mib};

void export_reused_blocks() {
  std::array<int, 2> handles{};
  if (pipe(handles.data()) != 0) std::_Exit(EXIT_FAILURE);
  std::vector<char*> blocks;
  for (const std::size_t bytes : shared_sizes) {
    on_device(bytes);  // A neighbour, so that a handle for the wrong address would show.
    CHECK(cudaFree(on_device(bytes)));
    blocks.push_back(on_device(bytes));
    CHECK(cudaMemset(blocks.back(), 5, bytes));
    cudaIpcMemHandle_t handle;
    CHECK(cudaIpcGetMemHandle(&handle, blocks.back()));
    if (write(handles[1], &handle, sizeof handle) != sizeof handle) std::_Exit(EXIT_FAILURE);
  }
  CHECK(cudaDeviceSynchronize());

  char self[] = "/proc/self/exe";
  char importer[] = "import_blocks";
  char* const arguments[] = {self, importer, nullptr};
  pid_t child = 0;
  int status = -1;
  dup2(handles[0], STDIN_FILENO);
  if (posix_spawn(&child, self, nullptr, nullptr, arguments, environ) == 0) {
    waitpid(child, &status, 0);
  }
  if (status != 0) std::_Exit(EXIT_FAILURE);
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    report(blocks[i], shared_sizes[i], 6);
    CHECK(cudaFree(blocks[i]));
  }
}

void import_blocks() {
  for (const std::size_t bytes : shared_sizes) {
    cudaIpcMemHandle_t handle;
    if (read(STDIN_FILENO, &handle, sizeof handle) != sizeof handle) std::_Exit(EXIT_FAILURE);
    void* block = nullptr;
    CHECK(cudaIpcOpenMemHandle(&block, handle, cudaIpcMemLazyEnablePeerAccess));
    report(block, bytes, 5);
    CHECK(cudaMemset(block, 6, bytes));
    CHECK(cudaDeviceSynchronize());
    CHECK(cudaIpcCloseMemHandle(block));
  }
}

__global__ void add_one(unsigned* words, std::size_t count) {
  const std::size_t index = blockIdx.x * std::size_t{blockDim.x} + threadIdx.x;
  if (index < count) ++words[index];
}

void large_pageable_copies() {
  constexpr std::size_t count = 25 * mib + 77;
  constexpr std::size_t bytes = count * sizeof(unsigned);
  unsigned* const words = reinterpret_cast<unsigned*>(on_device(bytes + sizeof(unsigned))) + 1;
  std::vector<unsigned> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::vector<unsigned> seen = numbers;
  for (cudaStream_t stream : {cudaStreamLegacy, cudaStreamPerThread, new_stream()}) {
    CHECK(cudaMemcpyAsync(words, seen.data(), bytes, cudaMemcpyHostToDevice, stream));
    add_one<<<count / 256 + 1, 256, 0, stream>>>(words, count);
    CHECK(cudaMemcpyAsync(seen.data(), words, bytes, cudaMemcpyDefault, stream));
    CHECK(cudaStreamSynchronize(stream));
  }
  std::iota(numbers.begin(), numbers.end(), 3);
  std::puts(seen == numbers ? "right" : "wrong");
}

int main(int count, char** arguments) {
  const std::map<std::string, void (*)()> cases{
      {"host_pool_as_host", copy_from_host_pool<cudaMemcpyHostToDevice>},
      {"host_pool_as_device", copy_from_host_pool<cudaMemcpyDeviceToDevice>},
      {"thrust_vector_in_host_pool", thrust_vector_in_host_pool},
      {"pageable_as_device", pageable_as_device},
      {"pin_up_to_a_limit", pin_up_to_a_limit},
      {"free_while_a_kernel_waits", free_while_a_kernel_waits},
      {"overwrite_after_pinned_free", overwrite_after_pinned_free},
      {"overwrite_after_pool_free", overwrite_after_pool_free},
      {"fork_with_pinned_memory", fork_with_pinned_memory},
      {"export_reused_blocks", export_reused_blocks},
      {"import_blocks", import_blocks},
      {"large_pageable_copies", large_pageable_copies},
  };
  const auto chosen = cases.find(count == 2 ? arguments[1] : "");
  if (chosen == cases.end()) {
    for (const auto& each : cases) std::fprintf(stderr, "%s\n", each.first.c_str());
    return EXIT_FAILURE;
  }
  chosen->second();
}
