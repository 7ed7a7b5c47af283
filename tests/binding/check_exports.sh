#!/usr/bin/env bash
# Usage: check_exports.sh LIBRARY LIST_SYMBOLS
# The library exports its entry points and nothing else that could replace a program's own symbol.
set -euo pipefail

expected=$({ "$2"; printf '%s\n' dlsym poolshim_preload_warning __asan_default_options; } | sort -u)
exported=$(nm --dynamic --defined-only --format=posix "$1" | cut -d' ' -f1 | sort)
diff <(echo "$expected") <(echo "$exported")
