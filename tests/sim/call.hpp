// The way into every entry point: the lock, the count, injected failures, and refusals as codes.
#pragma once

#include <map>
#include <new>

#include "process.hpp"

namespace sim {

// Shared by all the ABIs and twins of one name.
struct Call {
  const char* name = nullptr;
  bool needs_init = true;
  std::uint64_t count = 0;
  std::map<std::uint64_t, CUresult> planned_failures = {};  // by count
  double failure_probability = 0;
  CUresult random_failure = CUDA_SUCCESS;
};

// Adds an export to what cuGetProcAddress finds. `per_thread` is its twin, or null.
Call& register_export(const char* name, int version, void* legacy, void* per_thread);

// Counts the call, and says whether it may go ahead.
CUresult admit(Call& call, bool per_thread);

template <class Function, class... Arguments>
CUresult enter(Call& call, bool per_thread, Function function, Arguments... arguments) {
  const Lock lock;
  if (const CUresult failure = admit(call, per_thread)) return failure;
  try {
    function(arguments...);
    return current_call().result;
  } catch (const Refusal& refusal) {
    return refusal.code;
  } catch (const std::bad_alloc&) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
}

}  // namespace sim
