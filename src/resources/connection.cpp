#include "resources/connection.hpp"

#include <dlfcn.h>

#include <atomic>
#include <memory>

#include "driver/library.hpp"
#include "log/log.hpp"
#include "log/preload_warning.hpp"
#include "poolshim/detail/abi.h"
#include "stack/stack.hpp"

namespace poolshim::resources {
namespace {

using PreloadWarning = decltype(&poolshim_preload_warning);

struct Connection {
  driver::Library library;
  PreloadWarning preload_warning = nullptr;  // Null without the preload.
};

constexpr auto no_driver = static_cast<CUresult>(POOLSHIM_NO_DRIVER);

// Never destroyed, because the program's static destructors still free memory.
constinit std::atomic<const Connection*> connection = nullptr;
constinit std::atomic<bool> initialised = false;

template <class Function>
const void* object_of(Function* function) {
  Dl_info info{};
  dladdr(reinterpret_cast<const void*>(function), &info);
  return info.dli_fbase;
}

// A shim that was loaded too late to get in between leaves the hooked calls with the driver.
PreloadWarning find_preload(const Driver& found) {
  void* address = dlsym(RTLD_DEFAULT, "poolshim_preload_warning");
  dlerror();
  const bool is_between = object_of(found.init) != object_of(found.get_error_string);
  return is_between ? reinterpret_cast<PreloadWarning>(address) : nullptr;
}

// Takes no lock, since the caller may be in a library's constructor, holding the loader's.
bool load_driver() {
  void* handle = dlopen("libcuda.so.1", RTLD_NOW);
  dlerror();
  if (handle == nullptr) return false;

  // The program's own dlsym, so a preloaded shim answers with its exports.
  auto made = std::make_unique<Connection>();
  made->library = driver::load(handle, dlsym);
  made->preload_warning = find_preload(made->library.table);
  const Connection* none = nullptr;
  if (connection.compare_exchange_strong(none, made.get())) static_cast<void>(made.release());
  return true;
}

}  // namespace

CUresult connect() {
  if (initialised.load(std::memory_order_acquire)) return CUDA_SUCCESS;
  if (connection.load() == nullptr && !load_driver()) return no_driver;
  const CUresult result = call<&Driver::init>(0U);
  if (result == CUDA_SUCCESS) initialised.store(true, std::memory_order_release);
  return result;
}

const Driver& table() {
  const Connection& made = *connection.load(std::memory_order_acquire);
  return made.preload_warning != nullptr ? made.library.table : stack::private_top(made.library);
}

const char* describe(CUresult code) noexcept {
  if (code == no_driver) return "libcuda.so.1 cannot be loaded; install the NVIDIA driver";
  const char* text = nullptr;
  const Connection* made = connection.load();
  if (made != nullptr && made->library.table.get_error_string != nullptr) {
    made->library.table.get_error_string(code, &text);
  }
  return text != nullptr ? text : "unknown error";
}

void warn(const char* call, const char* message) noexcept {
  const Connection* made = connection.load();
  if (made != nullptr && made->preload_warning != nullptr) {
    made->preload_warning(call, message);
  } else {
    log::warning(call, message);
  }
}

}  // namespace poolshim::resources
