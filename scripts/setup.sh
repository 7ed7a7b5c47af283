# shellcheck shell=bash
# Sourced by the other scripts: checks the prerequisites and builds. Changes to the repository's
# root. BUILD_DIR (default `build`) and CMAKE_ARGS come from the environment.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
build_dir=$(realpath -m "${BUILD_DIR:-build}")
missing_packages=()

has_program() { command -v "$1" >/dev/null; }

has_header() {
  # shellcheck disable=SC2086  # CXXFLAGS is a list of words.
  "${CXX:-c++}" ${CXXFLAGS:-} -std=c++20 -E -x c++ - <<<"#include <$1>" >/dev/null 2>&1
}

# Usage: need PACKAGE CHECK...
need() { "${@:2}" || missing_packages+=("$1"); }

need_build_tools() {
  need g++ has_program "${CXX:-c++}"
  need cmake has_program cmake
  has_program make || need ninja-build has_program ninja
  need libfmt-dev has_header fmt/core.h
  need nlohmann-json3-dev has_header nlohmann/json_fwd.hpp
  if [[ ${CMAKE_ARGS:-} != *POOLSHIM_BUILD_CLI=OFF* ]]; then
    need libcli11-dev has_header CLI/Version.hpp
    need libpugixml-dev has_header pugiconfig.hpp
  fi
  need libgtest-dev has_header gtest/gtest_prod.h
  need libgmock-dev has_header gmock/internal/gmock-pp.h
}

# Touches the network only when something is missing.
install_missing_packages() {
  ((${#missing_packages[@]} > 0)) || return 0
  if ((EUID != 0)) || ! has_program apt-get; then
    echo "Some prerequisites are missing. On Debian or Ubuntu, install them with:" >&2
    echo "  sudo apt-get install ${missing_packages[*]}" >&2
    exit 1
  fi
  echo "Installing ${missing_packages[*]}"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
    "${missing_packages[@]}"
  missing_packages=()
}

find_cuda_toolkit() {
  local root
  for root in "${CUDAToolkit_ROOT:-}" "${CUDA_HOME:-}" "${CUDA_PATH:-}"; do
    if [[ -n $root && -x $root/bin/nvcc ]]; then
      PATH=$root/bin:$PATH
      return
    fi
  done
  has_program nvcc || PATH=$PATH:/usr/local/cuda/bin
  has_program nvcc && return
  cat >&2 <<'MESSAGE'
poolshim needs the CUDA toolkit, version 12 or later, but no GPU or driver to build.
Install it from https://developer.nvidia.com/cuda-downloads, then put its nvcc on PATH or set
CUDA_HOME to its folder.
MESSAGE
  exit 1
}

configure() {
  local arguments
  read -ra arguments <<<"${CMAKE_ARGS:-}"
  # Unlike -G, the variable leaves a folder that is already configured as it is.
  if has_program ninja; then export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}; fi
  cmake -S . -B "$build_dir" --log-level=WARNING -DBUILD_TESTING=ON "${arguments[@]}"
}

# Usage: build [TARGET...]
build() {
  find_cuda_toolkit
  need_build_tools
  install_missing_packages
  configure
  cmake --build "$build_dir" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" \
    --target "${@:-all}"
}
