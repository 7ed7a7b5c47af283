# shellcheck shell=bash disable=SC2034,SC2154
# Sourced by scripts/check-packages, after packaging/tools.sh: builds what its stages run.

unoptimised=(-DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG= -DCMAKE_COMPILE_WARNING_AS_ERROR=ON)
interposition_targets=(binding_routes binding_start binding_scripted binding_cudart
  binding_cudart_static hosts_test poolshim_demo)

# Usage: unpack_tarball ARCHITECTURE PREFIX
unpack_tarball() {
  local tarball
  tarball=$(package "poolshim-$version-linux-$1.tar.gz")
  mkdir "$2"
  tar -xf "$tarball" -C "$2" --strip-components=1
}

# Usage: configure_tests FOLDER OPTION...
configure_tests() {
  fetch_headers
  fetch_cuda 13.0
  # CMake would find this system's librt.
  cmake -S . -B "$@" "${unoptimised[@]}" -DPOOLSHIM_BUILD_CLI=OFF -DPOOLSHIM_LIBRARY= \
    -DCUDAToolkit_ROOT="$(cuda_root 13.0)" -DCUDAToolkit_rt_LIBRARY=-lrt \
    -DCMAKE_PREFIX_PATH="$tools/headers"
}

# Usage: build_for_old_glibc TARGET...
build_for_old_glibc() {
  fetch_compiler x86_64
  fetch gtest-x86_64 from_conda gtest=1.14 gmock=1.14
  PATH=$PATH:$tools/gcc-x86_64/bin configure_tests "$work/tests-old-glibc" \
    --toolchain "$PWD/packaging/toolchain.cmake" -DPOOLSHIM_ARCHITECTURE=x86_64 \
    -DCMAKE_CROSSCOMPILING_EMULATOR="$PWD/tests/packages/with_glibc.sh;$(sysroot_of x86_64)" \
    -DGTest_DIR="$tools/gtest-x86_64/lib/cmake/GTest" \
    -DCMAKE_EXE_LINKER_FLAGS="-Wl,-rpath,$tools/gtest-x86_64/lib" \
    -DCMAKE_SHARED_LINKER_FLAGS="-static-libstdc++ -static-libgcc"
  cmake --build "$work/tests-old-glibc" --target "$@"
}

# Usage: from_wheel FOLDER PLATFORM REQUIREMENT
from_wheel() {
  python3 -m pip install --quiet --no-deps --only-binary=:all: --target "$1" --platform "$2" "$3"
}

# Usage: build_for_aarch64 TARGET...
build_for_aarch64() {
  require_programs aarch64-linux-gnu-g++ qemu-aarch64
  fetch gtest-aarch64 from_debian arm64 libgtest-dev libgmock-dev
  fetch cudart-aarch64 from_wheel manylinux2014_aarch64 'nvidia-cuda-runtime==13.0.*'
  local cudart=$tools/cudart-aarch64/nvidia/cu13/lib
  configure_tests "$work/tests-aarch64" --toolchain "$PWD/cmake/aarch64.cmake" \
    -DGTest_DIR="$tools/gtest-aarch64/usr/lib/aarch64-linux-gnu/cmake/GTest" \
    -DCUDA_cudart_LIBRARY="$cudart/libcudart.so.13" \
    -DCUDA_cudart_static_LIBRARY="$cudart/libcudart_static.a"
  cmake --build "$work/tests-aarch64" --target "$@"
}

# Puts the demo and the simulated driver into $scratch. Both run on glibc 2.17 and later.
build_demo() {
  build_for_old_glibc poolshim_sim
  mkdir "$scratch/sim"
  cp "$work/tests-old-glibc/sim/libcuda.so.1" "$scratch/sim"
  compile_for_old_glibc x86_64 examples/demo.cpp -o "$scratch/demo" \
    -isystem "$(cuda_root 13.0)/include" "$scratch/sim/libcuda.so.1"
}

# Usage: run_interposition_tests BUILD_FOLDER [LIBRARY]
# Leaves out the tests that start this system's own programs.
run_interposition_tests() {
  cmake -B "$1" -S . -DPOOLSHIM_LIBRARY="${2:-}"
  ctest --test-dir "$1" --output-on-failure --no-tests=error \
    -R '^(binding\.|demo\.|hosts\.(lookup|lifetime)$)' -E '^binding\.exports$'
}
