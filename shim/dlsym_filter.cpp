// Every dlsym call in the process passes here, including those that a sanitizer or a replacement
// malloc makes before it works. So this file is uninstrumented and calls no library function.
#include "driver/linker.hpp"
#include "symbol_lookup.hpp"

namespace poolshim::shim {

extern "C" Verdict poolshim_filter_dlsym(void* handle, const char* symbol, const void* caller) {
  const bool may_be_ours = symbol != nullptr && symbol[0] == 'c' && symbol[1] == 'u' &&
                           symbol[2] >= 'A' && symbol[2] <= 'Z';
  if (may_be_ours) return look_up_symbol(handle, symbol, caller);
  return {linker::next_dlsym(), nullptr};
}

}  // namespace poolshim::shim
