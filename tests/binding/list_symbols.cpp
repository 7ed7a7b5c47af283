// Prints the driver symbols that libpoolshim.so must export.
#include <cstdio>

#include "binding/rows.hpp"

int main() {
  for (const auto& row : poolshim::test::hooked_rows()) std::puts(row.symbol.c_str());
}
