# conda-forge's compiler for glibc 2.17, which must be on PATH. POOLSHIM_ARCHITECTURE is x86_64 or
# aarch64. Either way it is a cross build, since the target's glibc is not this system's.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES POOLSHIM_ARCHITECTURE)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR ${POOLSHIM_ARCHITECTURE})
set(CMAKE_C_COMPILER ${POOLSHIM_ARCHITECTURE}-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${POOLSHIM_ARCHITECTURE}-conda-linux-gnu-g++)
