// Questions about the program and the libraries in this process. Each takes the loader's lock.
#pragma once

#include <link.h>

namespace poolshim::shim {

// Null for an address in no object, such as generated code.
const link_map* object_at(const void* address) noexcept;

// Looks in the object and its dependencies; for the main program, that is the global scope.
void* find_in_tree(const link_map& object, const char* symbol) noexcept;

bool is_in_driver(const void* address) noexcept;

// Whether one of the driver's exported functions begins at `address`.
bool is_driver_export(const void* address) noexcept;

}  // namespace poolshim::shim
