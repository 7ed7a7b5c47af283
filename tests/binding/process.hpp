// Looks at the process that a test runs in.
#pragma once

#include <dlfcn.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <string>

#include "driver/linker.hpp"

namespace poolshim::test {

// The name of the file that holds `address`, without its folder; empty if there is none.
inline std::string file_of(const void* address) {
  Dl_info info;
  if (dladdr(address, &info) == 0) return {};
  const std::string path = info.dli_fname;
  return path.substr(path.rfind('/') + 1);
}

inline bool is_in_shim(const void* address) { return file_of(address) == "libpoolshim.so"; }

inline void* open_driver(int scope = RTLD_LOCAL) {
  return dlopen("libcuda.so.1", RTLD_NOW | scope);
}

template <typename Function = void*>
Function look_up(void* handle, const char* symbol) {
  return reinterpret_cast<Function>(dlsym(handle, symbol));
}

// Goes around the shim.
template <typename Function = void*>
Function look_up_bare(void* handle, const char* symbol) {
  return reinterpret_cast<Function>(linker::libc_dlsym()(handle, symbol));
}

// The shim starts once in a process, so a test of how it starts needs a process of its own.
template <typename Body>
void in_child_process(Body body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  ASSERT_NE(child, -1);
  if (child == 0) {
    body();
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0) << "the child process failed";
}

}  // namespace poolshim::test
