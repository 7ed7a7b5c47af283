#!/usr/bin/env bash
# Usage: neighbours.sh CASE SHIM PROGRAM [NEIGHBOUR]
# Runs allocate.cpp with something else in the process that also gets in between.
set -euo pipefail
name=$1 shim=$2 program=$3 neighbour=${4:-}
export POOLSHIM_EMULATE=vgpu

# Usage: expect PRELOAD LINE...
expect() {
  local preload=$1 output
  shift
  output=$(LD_PRELOAD=$preload "$program" 2>&1) || { echo "$output"; exit 1; }
  diff <(printf '%s\n' "$@") <(uniq <<<"$output")
}

plain=("allocating asynchronously" allocated)
wrapped="wrapper: cuMemAlloc"

# Proves that success below is the shim's doing.
if POOLSHIM_MODE=observe LD_PRELOAD=$shim "$program" >/dev/null 2>&1; then
  echo "$program does not need the shim"
  exit 1
fi

case $name in
  jemalloc)
    [[ -f $neighbour ]] || { echo "libjemalloc.so.2 is not installed"; exit 77; }
    expect "$shim:$neighbour" "${plain[@]}"
    expect "$neighbour:$shim" "${plain[@]}"
    ;;
  wrapper_after_us)
    # The pool's slab goes through the wrapper too.
    expect "$shim:$neighbour" "$wrapped" "${plain[0]}" "$wrapped" "${plain[1]}"
    ;;
  wrapper_before_us)
    expect "$neighbour:$shim" "$wrapped" "${plain[@]}"
    ;;
  asan)
    # The pool keeps its state until the process ends, and none of it may look like a leak.
    expect "$shim" "${plain[@]}"
    if output=$(ASAN_OPTIONS=verify_asan_link_order=1 LD_PRELOAD=$shim "$program" 2>&1); then
      echo "the shim's default overrode ASAN_OPTIONS"
      exit 1
    fi
    grep -q "does not come first" <<<"$output"
    ;;
  *) echo "no such case: $name"; exit 1 ;;
esac
