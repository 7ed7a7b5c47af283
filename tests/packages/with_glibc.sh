#!/bin/sh
# Usage: with_glibc.sh SYSROOT PROGRAM [ARGUMENT...]
# Runs an x86-64 program with the loader and the libraries of SYSROOT. The loader is mounted in place,
# because that of glibc 2.17 runs a program's constructors twice when it is started by name.
libraries=$1/lib64
shift
exec bwrap --dev-bind / / --ro-bind "$libraries" "$(realpath /lib64)" \
  --setenv LD_LIBRARY_PATH "$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" "$@"
