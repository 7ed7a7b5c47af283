#!/usr/bin/env bash
# Usage: check_needed.sh LIBRARY
# The library is inherited by every child process, so it may need nothing but glibc.
set -euo pipefail

needed=$(readelf --dynamic "$1" | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p')
grep -qx 'libc\.so\.6' <<<"$needed"
if grep -Ev '^(lib(c|m|dl|pthread|rt)\.so|ld-linux)' <<<"$needed"; then
  echo "$1 needs the libraries above, which are not part of glibc"
  exit 1
fi
