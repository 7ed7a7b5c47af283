# Defines poolshim::poolshim, the C++ memory resources. It depends on no other package.
include("${CMAKE_CURRENT_LIST_DIR}/poolshim-targets.cmake")
