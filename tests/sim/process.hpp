// What the whole simulator shares: the lock, the devices, refusals and violations.
//
// Every function of the simulator runs under the one lock, and only pause() and run_unlocked() let
// go of it. Tables are never destroyed, because programs call the driver from their static
// destructors.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "driver/cuda_api.hpp"

namespace sim {

constexpr std::size_t mebibyte = std::size_t{1} << 20;
constexpr std::size_t granularity = 2 * mebibyte;
constexpr std::size_t alignment = 512;
constexpr std::size_t absurd_size = std::size_t{1} << 47;

constexpr std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

inline char* pointer_to(CUdeviceptr address) { return std::bit_cast<char*>(address); }
inline CUdeviceptr address_of(const void* pointer) { return std::bit_cast<CUdeviceptr>(pointer); }

class Lock {
 public:
  Lock();
  ~Lock();
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
};

// Sleeps without the lock. Streams, events and memory may be gone afterwards.
void pause(unsigned microseconds);

// Runs a test's code, which may call the driver, in the middle of an entry point.
void run_unlocked(const std::function<void()>& function);

// Runs the function on a new thread, which does not hold the lock.
void run_on_new_thread(std::function<void()> function);

// Ends the current call with this code.
struct Refusal {
  CUresult code;
};

[[noreturn]] void refuse(CUresult code);

inline void require(bool condition, CUresult code = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) refuse(code);
}

// An argument that must not be null.
template <class T>
T& required(T* pointer) {
  if (!pointer) refuse(CUDA_ERROR_INVALID_VALUE);
  return *pointer;
}

[[gnu::format(printf, 1, 2)]] void report_violation(const char* format, ...);

// Seeded by SIM_SEED.
std::uint64_t random_below(std::uint64_t limit);

// Never repeats, and is never zero.
std::uint64_t next_id();

// A handle that never repeats. It points at nothing.
template <class Handle>
Handle next_handle() {
  return std::bit_cast<Handle>((std::uint64_t{1} << 40) + next_id() * 16);
}

struct Device {
  std::string name;
  int major = 9;
  int minor = 0;
  int shared_bytes = 227 << 10;  // For a block that opts in.
  bool has_pools = true;
  bool has_vmm = true;
  std::size_t capacity = 4096 * mebibyte;
  std::size_t used = 0;
  std::size_t pinned = 0;

  bool has_room(std::size_t bytes) const { return bytes <= capacity - used; }
};

struct Process {
  std::vector<Device> devices;
  int version = 0;
  bool initialised = false;
  bool forked = false;
  int running_destructors = 0;
  bool joins_destructors = false;
  bool reuses_at_once = false;
  bool has_destroyed_executables = false;  // Since an allocation last ran out of memory.
  int running_host_functions = 0;
  std::vector<std::string> violations;
};

Process& process();
Device& device_at(CUdevice ordinal);

// The version of the library being built: the limit of SIM_DRIVER_VERSION.
extern const int built_version;

// The entry point that this thread is in.
struct CurrentCall {
  const char* name;
  bool per_thread;  // a null stream is CU_STREAM_PER_THREAD
  CUresult result;  // for answers such as "not ready", which are too frequent to throw
};

CurrentCall& current_call();

}  // namespace sim
