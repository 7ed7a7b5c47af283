// The dlsym route: what the lookup would give without the shim, with our exports in place of the
// driver's.
#pragma once

#include "driver/linker.hpp"

namespace poolshim::shim {

// Returned in two registers to dlsym_entry.S.
struct Verdict {
  linker::Dlsym next;  // Where to jump with the caller's arguments, or null to return `answer`.
  void* answer;
};

// `caller` is dlsym's return address. A null answer comes with a message for dlerror().
Verdict look_up_symbol(void* handle, const char* symbol, const void* caller) noexcept;

}  // namespace poolshim::shim
