// What the kernel has mapped in this process.
#pragma once

#include <cstddef>
#include <cstdint>

namespace poolshim {

// Whether the whole range is ordinary memory that can be read, or written, without a signal. A
// program may handle such a signal on its own thread, but on one of ours it would be fatal.
bool is_accessible(std::uintptr_t address, std::size_t bytes, bool write);

// Makes a fresh range writable in one system call, which is faster than a fault for each page.
// Does nothing before Linux 5.14.
void populate(void* address, std::size_t bytes);

}  // namespace poolshim
