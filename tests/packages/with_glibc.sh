#!/bin/sh
# Usage: with_glibc.sh SYSROOT PROGRAM [ARGUMENT...]
# Runs an x86-64 program with the loader and the libraries of SYSROOT.
libraries=$1/lib64
shift
exec "$libraries/ld-linux-x86-64.so.2" \
  --library-path "$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" "$@"
