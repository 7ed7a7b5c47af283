// Which contexts the process has, and whether they are busy. Thread-safe.
#pragma once

#include <vector>

#include "pool/marker.hpp"

namespace poolshim::route {

// The contexts that the program has created. Forgetting says whether it was one.
void note_created_context(CUcontext handle);
bool forget_created_context(CUcontext handle);

// Then a wait for one context may not cover all the work on a block.
bool has_several_contexts();

// Whether the driver can record an event behind all work of a context (CUDA 12.5).
bool can_mark_contexts();
// Marks the work so far of all contexts, `one` of which the caller knows. No capture may be open.
CUresult mark_all_contexts(const std::shared_ptr<Context>& one, std::vector<Marker>* markers);

// Whether the context has no work, so that a real free will not wait. On a driver that cannot mark
// contexts, it does not see non-blocking streams that have never used a pool.
bool is_quiet(Context& context);

}  // namespace poolshim::route
