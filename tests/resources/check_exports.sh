#!/usr/bin/env bash
# Usage: check_exports.sh LIBRARY HEADER
# The library exports the header's functions and nothing else, so linking it replaces no symbol.
set -euo pipefail

expected=$(grep -oP '\bpoolshim_\w+(?=\()' "$2" | sort)
exported=$(nm --dynamic --defined-only --format=posix "$1" | awk '$2 != "A" { print $1 }' |
  cut -d@ -f1 | sort)
diff <(echo "$expected") <(echo "$exported")
