# shellcheck shell=bash
# Sourced by the release scripts: fetches pinned compilers, libraries and CUDA toolkits into
# $work/tools, each once. Changes to the repository's root, and installs nothing on the system.
# BUILD_DIR (default `build-package`) comes from the environment.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
work=$(realpath -m "${BUILD_DIR:-build-package}")
tools=$work/tools
# shellcheck disable=SC2034  # For the scripts that source this.
version=$(sed -n 's/^project(poolshim VERSION \([0-9.]*\) .*/\1/p' CMakeLists.txt)
export CMAKE_GENERATOR=Ninja

fail() {
  echo "${0##*/}: $1" >&2
  exit 1
}

require_programs() {
  local program
  for program; do
    command -v "$program" >/dev/null || fail "$program is not on PATH; see docs/install.md"
  done
}

# Usage: fetch NAME COMMAND [ARGUMENT...]
# Runs `COMMAND $tools/NAME ARGUMENT...`, unless the same call has filled that folder already.
fetch() {
  local folder=$tools/$1
  [[ ! -f $folder.done || $(<"$folder.done") != "${*:2}" ]] || return 0
  echo "Fetching $1"
  rm -rf "$folder" "$folder.done"
  mkdir -p "$tools"
  "$2" "$folder" "${@:3}"
  echo "${*:2}" >"$folder.done"
}

# Usage: from_conda FOLDER PACKAGE...
from_conda() {
  require_programs micromamba
  micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
}

# Usage: from_debian FOLDER ARCHITECTURE PACKAGE...
# Has package lists of its own, so that the system needs no foreign architecture.
from_debian() (
  require_programs apt-get dpkg-deb
  mkdir -p "$1/apt/lists/partial"
  cd "$1/apt" || exit
  touch status
  options=(-qq -o "APT::Architecture=$2" -o "APT::Architectures=$2" -o "APT::Sandbox::User=$(id -un)"
    -o "Dir::State=$PWD" -o "Dir::State::status=$PWD/status" -o "Dir::Cache=$PWD")
  apt-get "${options[@]}" update
  apt-get "${options[@]}" download "${@:3}"
  for package in *.deb; do dpkg-deb --extract "$package" "$1"; done
  rm -r "$1/apt"
)

# Usage: debian_name ARCHITECTURE
debian_name() { if [[ $1 == x86_64 ]]; then echo amd64; else echo arm64; fi; }

# Usage: fetch_compiler ARCHITECTURE
# The compiler for glibc 2.17, with a copy of that glibc. It comes to $tools/gcc-ARCHITECTURE.
fetch_compiler() {
  local platform=linux-${1/x86_64/64}
  fetch "gcc-$1" from_conda "gxx_$platform=14" "sysroot_$platform=2.17"
  # As it comes, it gives whatever it links a run path into its own folder.
  find "$tools/gcc-$1/lib/gcc" -name specs -exec sed -i 's/%{!static:-rpath [^}]*}//' {} +
}

# Usage: fetch_cuda VERSION
# The headers, the runtime and enough of nvcc for CMake to find them, in $tools/cuda-VERSION.
fetch_cuda() {
  fetch "cuda-$1" from_conda "cuda-version=$1" cuda-cudart-dev cuda-nvcc-dev_linux-64 cuda-nvcc-tools
}

cuda_root() { echo "$tools/cuda-$1/targets/x86_64-linux"; }

sysroot_of() { echo "$tools/gcc-$1/$1-conda-linux-gnu/sysroot"; }

# Usage: compile_for_old_glibc ARCHITECTURE ARGUMENT...
compile_for_old_glibc() {
  "$tools/gcc-$1/bin/$1-conda-linux-gnu-g++" -std=c++20 -Wall -Wextra -Werror \
    -static-libstdc++ -static-libgcc "${@:2}"
}

fetch_headers() { fetch headers from_conda fmt=9.1 nlohmann_json=3.11 cli11=2.3; }

# Usage: package PATTERN
# Prints the path of that file in dist/.
package() { compgen -G "$PWD/dist/$1" || fail "there is no dist/$1; run scripts/package"; }
