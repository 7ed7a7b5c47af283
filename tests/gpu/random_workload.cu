// Threads allocate, hand over, capture and free at random. Kernels write a pattern into each block
// and check it just before its free, often behind a delay, so a block that is reused early shows.
//
// Usage: random_workload [seed [steps for each thread]]. The output depends on nothing else.
#include <algorithm>
#include <array>
#include <mutex>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "program.cuh"

namespace {

struct Tally {
  unsigned long long blocks;
  unsigned long long wrong_bytes;
};

struct Block {
  unsigned char* data;
  unsigned bytes;
  unsigned tag;
};

__device__ unsigned char pattern(Block block, unsigned i) {
  return (block.tag + i) * 2654435761U >> 24;
}

__global__ void write_pattern(Block block) {
  const unsigned stride = gridDim.x * blockDim.x;
  for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < block.bytes; i += stride) {
    block.data[i] = pattern(block, i);
  }
}

__global__ void check_pattern(Block block, Tally* tally) {
  const unsigned first = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned wrong = 0;
  for (unsigned i = first; i < block.bytes; i += gridDim.x * blockDim.x) {
    wrong += block.data[i] != pattern(block, i);
  }
  if (wrong) atomicAdd(&tally->wrong_bytes, wrong);
  if (first == 0) atomicAdd(&tally->blocks, 1);
}

__global__ void delay(unsigned microseconds) {
  for (const auto start = nanoseconds(); nanoseconds() - start < microseconds * 1000ULL;) {
  }
}

constexpr unsigned threads_per_group = 256;

// Few enough that kernels of different streams overlap.
unsigned groups_for(Block block) { return std::min(block.bytes / 4096 + 1, 128U); }

void write(Block block, cudaStream_t stream) {
  write_pattern<<<groups_for(block), threads_per_group, 0, stream>>>(block);
  CHECK(cudaGetLastError());
}

void check(Block block, Tally* tally, cudaStream_t stream) {
  check_pattern<<<groups_for(block), threads_per_group, 0, stream>>>(block, tally);
  CHECK(cudaGetLastError());
}

cudaEvent_t record(cudaStream_t stream) {
  cudaEvent_t event = nullptr;
  CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  CHECK(cudaEventRecord(event, stream));
  return event;
}

void wait_and_destroy(cudaEvent_t event, cudaStream_t stream) {
  CHECK(cudaStreamWaitEvent(stream, event));
  CHECK(cudaEventDestroy(event));
}

// A block, and the event after which its pattern is complete.
using Parcel = std::pair<Block, cudaEvent_t>;

// What the threads share. `mutex` guards `parcels`.
struct World {
  std::array<cudaMemPool_t, 2> pools{};
  Tally* tally = nullptr;
  std::mutex mutex;
  std::vector<Parcel> parcels;
};

class Worker {
 public:
  Worker(World& world, unsigned seed) : world_(world), random_(seed) {}

  void run(unsigned steps) {
    for (unsigned i = 0; i < steps; ++i) step();
    while (!live_.empty()) free_one();
    receive();
    for (cudaStream_t stream : streams_) CHECK(cudaStreamSynchronize(stream));
  }

 private:
  static constexpr std::size_t max_live = 32;

  void step() {
    const unsigned roll = below(100);
    if (live_.empty() || (roll < 46 && live_.size() < max_live)) return allocate_one();
    if (roll < 82) return free_one();
    if (roll < 88) return send();
    if (roll < 93) return receive();
    if (roll < 95) return run_graph();
    if (roll < 97) return replace_stream();
    if (roll < 99) return CHECK(cudaStreamSynchronize(streams_[any_lane()]));
    CHECK(cudaMemPoolTrimTo(any_pool(), 0));
  }

  void allocate_one() {
    const unsigned lane = any_lane();
    live_.push_back({written_block(streams_[lane]), lane});
  }

  void free_one() {
    const auto [block, lane] = take_live();
    cudaStream_t stream = streams_[below(4) ? lane : any_lane()];
    if (stream != streams_[lane]) wait_and_destroy(record(streams_[lane]), stream);
    if (below(3) == 0) delay<<<1, 1, 0, stream>>>(below(400));
    check_and_free(block, stream);
  }

  void send() {
    const auto [block, lane] = take_live();
    cudaEvent_t written = record(streams_[lane]);
    const std::lock_guard lock(world_.mutex);
    world_.parcels.push_back({block, written});
  }

  // What arrives depends on timing, so it must not affect the random numbers.
  void receive() {
    cudaStream_t stream = streams_[any_lane()];
    std::vector<Parcel> parcels;
    {
      const std::lock_guard lock(world_.mutex);
      parcels.swap(world_.parcels);
    }
    for (const auto& [block, written] : parcels) {
      wait_and_destroy(written, stream);
      check_and_free(block, stream);
    }
  }

  // The graph frees one block itself and leaves one to the stream. It is destroyed while it runs.
  void run_graph() {
    cudaStream_t stream = streams_[any_lane()];
    cudaGraph_t graph = nullptr;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    const Block scratch = written_block(stream);
    const Block result = written_block(stream);
    delay<<<1, 1, 0, stream>>>(below(400));
    check_and_free(scratch, stream);
    CHECK(cudaStreamEndCapture(stream, &graph));

    cudaGraphExec_t executable = nullptr;
    CHECK(cudaGraphInstantiate(&executable, graph, 0));
    for (int launch = 0; launch < 2; ++launch) {
      CHECK(cudaGraphLaunch(executable, stream));
      check_and_free(result, stream);
    }
    CHECK(cudaGraphExecDestroy(executable));
    CHECK(cudaGraphDestroy(graph));
  }

  // The old stream goes first, with its work pending, so that the new one may get its handle.
  void replace_stream() {
    cudaEvent_t finished = record(streams_[0]);
    CHECK(cudaStreamDestroy(streams_[0]));
    streams_[0] = new_stream();
    const Block early = written_block(streams_[0]);
    wait_and_destroy(finished, streams_[0]);
    check_and_free(early, streams_[0]);
  }

  Block written_block(cudaStream_t stream) {
    const unsigned magnitude = 1U << below(26);
    Block block{nullptr, magnitude + below(magnitude), static_cast<unsigned>(random_())};
    if (below(2)) {
      CHECK(cudaMallocAsync(&block.data, block.bytes, stream));
    } else {
      CHECK(cudaMallocFromPoolAsync(&block.data, block.bytes, any_pool(), stream));
    }
    write(block, stream);
    return block;
  }

  void check_and_free(Block block, cudaStream_t stream) const {
    check(block, world_.tally, stream);
    CHECK(cudaFreeAsync(block.data, stream));
  }

  std::pair<Block, unsigned> take_live() {
    std::swap(live_[below(live_.size())], live_.back());
    const auto taken = live_.back();
    live_.pop_back();
    return taken;
  }

  unsigned below(std::size_t limit) { return random_() % limit; }
  unsigned any_lane() { return below(streams_.size()); }
  cudaMemPool_t any_pool() { return world_.pools[below(world_.pools.size())]; }

  World& world_;
  std::mt19937 random_;
  std::array<cudaStream_t, 3> streams_{new_stream(), new_stream(), cudaStreamPerThread};
  std::vector<std::pair<Block, unsigned>> live_;  // With the index of the stream that wrote it.
};

cudaMemPool_t new_pool(unsigned long long release_threshold) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  cudaMemPool_t pool = nullptr;
  CHECK(cudaMemPoolCreate(&pool, &properties));
  CHECK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &release_threshold));
  return pool;
}

Tally take(Tally* tally) {
  Tally taken{};
  CHECK(cudaDeviceSynchronize());
  CHECK(cudaMemcpy(&taken, tally, sizeof taken, cudaMemcpyDeviceToHost));
  CHECK(cudaMemset(tally, 0, sizeof taken));
  CHECK(cudaDeviceSynchronize());
  return taken;
}

// Also loads the kernels, which would otherwise happen during some thread's capture.
bool notices_a_foreign_pattern(Tally* tally) {
  Block block{nullptr, 64, 1};
  CHECK(cudaMalloc(&block.data, block.bytes));
  write(block, nullptr);
  delay<<<1, 1>>>(1);
  block.tag = 2;
  check(block, tally, nullptr);
  CHECK(cudaFree(block.data));
  return take(tally).wrong_bytes > 0;
}

}  // namespace

int main(int argc, char** argv) {
  constexpr unsigned thread_count = 4;
  const unsigned seed = argc > 1 ? std::strtoul(argv[1], nullptr, 10) : 1;
  const unsigned steps = argc > 2 ? std::strtoul(argv[2], nullptr, 10) : 1500;

  World world;
  world.pools = {new_pool(0), new_pool(~0ULL)};
  CHECK(cudaMalloc(&world.tally, sizeof(Tally)));
  CHECK(cudaMemset(world.tally, 0, sizeof(Tally)));
  if (!notices_a_foreign_pattern(world.tally)) {
    std::fprintf(stderr, "the check missed a pattern that was wrong on purpose\n");
    return EXIT_FAILURE;
  }

  std::vector<std::thread> threads;
  for (unsigned i = 0; i < thread_count; ++i) {
    threads.emplace_back([&, i] { Worker(world, seed * thread_count + i).run(steps); });
  }
  for (std::thread& thread : threads) thread.join();

  const Tally tally = take(world.tally);
  std::printf("seed %u: %llu blocks checked, %llu wrong bytes\n", seed, tally.blocks,
              tally.wrong_bytes);
  return tally.wrong_bytes ? EXIT_FAILURE : EXIT_SUCCESS;
}
