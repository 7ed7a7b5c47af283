#include "log/calling_library.hpp"

#include <dlfcn.h>
#include <unwind.h>

#include <array>
#include <span>
#include <string_view>

namespace poolshim::log {
namespace {

struct Backtrace {
  std::array<const void*, 64> frames{};
  std::size_t depth = 0;
};

_Unwind_Reason_Code add_frame(_Unwind_Context* context, void* argument) {
  auto& backtrace = *static_cast<Backtrace*>(argument);
  // A return address can lie just past the end of its object; the call itself cannot.
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  backtrace.frames[backtrace.depth++] = reinterpret_cast<const void*>(_Unwind_GetIP(context) - 1);
  return backtrace.depth < backtrace.frames.size() ? _URC_NO_REASON : _URC_END_OF_STACK;
}

// Python wheels rename the runtime, as in libcudart-9335f6a2.so.12.
bool is_cuda(std::string_view file) {
  return file.starts_with("libcuda.so") || file.starts_with("libcudart");
}

}  // namespace

std::string calling_library() {
  Dl_info own{};
  if (dladdr(reinterpret_cast<const void*>(&add_frame), &own) == 0) return {};

  Backtrace backtrace;
  _Unwind_Backtrace(add_frame, &backtrace);
  for (const void* frame : std::span(backtrace.frames).first(backtrace.depth)) {
    Dl_info object{};
    if (dladdr(frame, &object) == 0 || object.dli_fname == nullptr) continue;
    const std::string_view path = object.dli_fname;
    const std::string_view file = path.substr(path.rfind('/') + 1);
    if (object.dli_fbase != own.dli_fbase && !is_cuda(file)) return std::string(file);
  }
  return {};
}

}  // namespace poolshim::log
