#include "loaded_object.hpp"

#include <dlfcn.h>

#include <string_view>

#include "driver/library.hpp"
#include "driver/linker.hpp"

namespace poolshim::shim {

const link_map* object_at(const void* address) noexcept {
  Dl_info info;
  void* object = nullptr;
  if (dladdr1(address, &info, &object, RTLD_DL_LINKMAP) == 0) return nullptr;
  return static_cast<const link_map*>(object);
}

void* find_in_tree(const link_map& object, const char* symbol) noexcept {
  void* handle = dlopen(object.l_name, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return nullptr;
  void* address = linker::libc_dlsym()(handle, symbol);
  dlclose(handle);
  return address;
}

bool is_in_driver(const void* address) noexcept {
  const link_map* object = object_at(address);
  if (object == nullptr) return false;

  // On WSL2 the driver is two files: libcuda.so.1 opens libcuda.so.1.1.
  const std::string_view path = object->l_name;
  if (path.substr(path.rfind('/') + 1).starts_with("libcuda.so")) return true;

  void* handle = driver::find_loaded();
  link_map* driver = nullptr;
  return handle != nullptr && dlinfo(handle, RTLD_DI_LINKMAP, &driver) == 0 && object == driver;
}

bool is_driver_export(const void* address) noexcept {
  Dl_info info;
  if (dladdr(address, &info) == 0 || info.dli_saddr != address) return false;
  return driver::exports_at(info.dli_sname, address);
}

}  // namespace poolshim::shim
