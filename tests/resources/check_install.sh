#!/usr/bin/env bash
# Usage: check_install.sh CMAKE BUILD_FOLDER [CMAKE OPTION...]
# Installs the resources, moves the installation, then builds and runs a program against it.
set -euo pipefail

cmake=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$cmake" --install "$2" --component resources --prefix "$work/first"
mv "$work/first" "$work/moved"
"$cmake" -S "$(dirname "$0")/consumer" -B "$work/build" -DCMAKE_PREFIX_PATH="$work/moved" "${@:3}"
"$cmake" --build "$work/build"
ldd "$work/build/consumer" | grep -F "$work/moved"
"$work/build/consumer"
