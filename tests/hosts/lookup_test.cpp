// dlsym keeps its meaning. This program is not linked against a driver; only its children load one.
#include <gtest/gtest.h>

#include "binding/process.hpp"
#include "driver/cuda_api.hpp"

namespace poolshim::test {
namespace {

class Plugin {
 public:
  explicit Plugin(const char* path, int flags = 0) : handle_(dlopen(path, RTLD_NOW | flags)) {
    EXPECT_NE(handle_, nullptr) << dlerror();
  }

  [[nodiscard]] void* handle() const { return handle_; }

  // dlsym, called from inside the plugin.
  void* asks(void* handle, const char* symbol) const {
    return look_up<linker::Dlsym>(handle_, "plugin_dlsym")(handle, symbol);
  }

  [[nodiscard]] void* linked_init() const {
    return look_up<void* (*)()>(handle_, "plugin_linked_init")();
  }

 private:
  void* handle_;
};

void expect_not_found(void* handle, const char* symbol) {
  EXPECT_EQ(dlsym(handle, symbol), nullptr);
  const char* error = dlerror();
  ASSERT_NE(error, nullptr);
  EXPECT_NE(std::string(error).find(symbol), std::string::npos) << error;
}

void expect_no_driver_in_global_scope() {
  for (void* handle : {RTLD_DEFAULT, RTLD_NEXT, dlopen(nullptr, RTLD_NOW)}) {
    expect_not_found(handle, "cuInit");
    expect_not_found(handle, "cuGetProcAddress_v2");
  }
}

TEST(Lookup, WithNoDriverLoadedNoExportIsFoundAndNoneGetsLoaded) {
  expect_no_driver_in_global_scope();
  EXPECT_EQ(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), nullptr);
}

TEST(Lookup, DriverOpenedLocallyIsNotFoundGlobally) {
  in_child_process([] {
    EXPECT_TRUE(is_in_shim(dlsym(open_driver(), "cuInit")));
    expect_no_driver_in_global_scope();
  });
}

TEST(Lookup, DriverOpenedGloballyIsFoundAsTheShim) {
  in_child_process([] {
    open_driver(RTLD_GLOBAL);
    EXPECT_TRUE(is_in_shim(dlsym(RTLD_DEFAULT, "cuInit")));
    EXPECT_TRUE(is_in_shim(dlsym(RTLD_NEXT, "cuInit")));
  });
}

TEST(Lookup, DefaultSearchesTheCallersOwnDependencies) {
  in_child_process([] {
    const Plugin plugin(DRIVER_PLUGIN);
    EXPECT_TRUE(is_in_shim(plugin.asks(RTLD_DEFAULT, "cuMemAllocAsync")));
    EXPECT_EQ(file_of(plugin.asks(RTLD_DEFAULT, "cuEventQuery")), "libcuda.so.1");
    EXPECT_NE(plugin.asks(RTLD_DEFAULT, "plugin_dlsym"), nullptr);
    expect_no_driver_in_global_scope();
  });
}

TEST(Lookup, NextStartsAfterTheCallerAndNotAfterTheShim) {
  in_child_process([] {
    const Plugin stubs(STUB_PLUGIN, RTLD_GLOBAL);
    EXPECT_NE(dlsym(RTLD_NEXT, "cudnnCreate"), nullptr);
    EXPECT_EQ(stubs.asks(RTLD_NEXT, "cudnnCreate"), nullptr);
    EXPECT_EQ(stubs.asks(RTLD_NEXT, "cuInit"), nullptr);
    const Plugin plugin(DRIVER_PLUGIN);
    EXPECT_EQ(file_of(plugin.asks(RTLD_NEXT, "cuInit")), "libcuda.so.1");
  });
}

TEST(Lookup, DriversNameInAnotherLibraryIsLeftAlone) {
  in_child_process([] {
    open_driver();
    const Plugin stubs(STUB_PLUGIN);
    EXPECT_EQ(file_of(dlsym(stubs.handle(), "cuInit")), "libstub_plugin.so");
    EXPECT_EQ(file_of(dlsym(stubs.handle(), "cudnnCreate")), "libstub_plugin.so");
    EXPECT_EQ(file_of(stubs.asks(RTLD_DEFAULT, "cuInit")), "libstub_plugin.so");
    expect_not_found(stubs.handle(), "cuMemAllocAsync");
  });
}

TEST(Lookup, LibraryThatDependsOnTheDriverReachesTheShim) {
  in_child_process([] {
    const Plugin plugin(DRIVER_PLUGIN);
    EXPECT_TRUE(is_in_shim(plugin.linked_init()));
    EXPECT_EQ(dlsym(plugin.handle(), "cuInit"), plugin.linked_init());
  });
}

TEST(Lookup, ProgramBuiltAgainstAnyVersionOfDlsymReachesTheShim) {
  in_child_process([] {
    const Plugin old(OLD_GLIBC_PLUGIN);
    EXPECT_TRUE(is_in_shim(old.asks(open_driver(), "cuInit")));
    EXPECT_TRUE(is_in_shim(dlsym(open_driver(), "cuInit")));
  });
}

// The sanitizers refuse RTLD_DEEPBIND.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
TEST(Lookup, DeepBoundLibraryGetsTheBareDriverByEveryRoute) {
  in_child_process([] {
    const Plugin plugin(DRIVER_PLUGIN, RTLD_DEEPBIND);
    EXPECT_EQ(file_of(plugin.linked_init()), "libcuda.so.1");
    EXPECT_EQ(plugin.asks(open_driver(), "cuInit"), plugin.linked_init());
  });
}

TEST(Lookup, DeepBoundLibraryReachesTheShimWhenLinkedAgainstIt) {
  in_child_process([] {
    const Plugin plugin(SHIM_PLUGIN, RTLD_DEEPBIND);
    EXPECT_TRUE(is_in_shim(plugin.linked_init()));
    EXPECT_EQ(plugin.asks(open_driver(), "cuInit"), plugin.linked_init());
  });
}
#endif

}  // namespace
}  // namespace poolshim::test
