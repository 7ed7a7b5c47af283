#!/usr/bin/env bash
# Usage: check_cccl.sh FOLDER MAJOR.MINOR COMPILER [OPTION...]
# Compiles cccl_check.cpp against the CCCL under FOLDER, or exits with 77 if there is none.
set -euo pipefail

folder=$1 version=$2
header=$(find "$folder" -path '*/cuda/version' -print -quit 2>/dev/null) || true
if [[ -z $header ]]; then
  echo "skipped: no CCCL $version in $folder; .ci/run installs it"
  exit 77
fi
"$3" -std=c++17 -fsyntax-only -Wall -Wextra -Wshadow -Werror -isystem "${header%/cuda/version}" \
  -DEXPECTED_CCCL=$((${version%.*} * 1000 + ${version#*.})) "${@:4}" \
  "$(dirname "$0")/cccl_check.cpp"
