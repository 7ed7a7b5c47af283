#!/usr/bin/env bash
# Usage: run_kit.sh FOLDER
# Runs a folder made by scripts/release-kit on this machine's GPU. Each program must work bare, fail
# on an emulated vGPU, and give the bare output once the released library repairs it.
set -uo pipefail

runtimes=(11.2 12.0 12.9 13.0)
training=$(realpath "$(dirname "$0")/../gpu/frameworks/torch_training.py")

fail() {
  echo "FAILED: $1"
  exit 1
}

# Usage: start NAME COMMAND...
start() {
  { timeout --kill-after=5 60 "${@:2}" >"$1.out" 2>"$1.err"; echo $? >"$1.status"; } &
}

start_runtime() {
  local program=runtime-$1/program shim=(LD_PRELOAD="$PWD/tarball/lib/libpoolshim.so")
  shim+=(POOLSHIM_EMULATE=vgpu POOLSHIM_LOG=stderr)
  start "$1.bare" "$program"
  start "$1.alone" env "${shim[@]}" POOLSHIM_MODE=observe "$program"
  start "$1.repaired" env "${shim[@]}" "$program"
}

start_pytorch() {
  local run=(wheel/bin/poolshim run --emulate vgpu)
  local -x PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync OMP_NUM_THREADS=1
  start pytorch.bare python3 "$training"
  start pytorch.alone "${run[@]}" --mode observe -- python3 "$training"
  start pytorch.repaired "${run[@]}" -- python3 "$training"
}

succeeded() { [[ $(<"$1.status") == 0 ]]; }
works() { succeeded "$1.bare" && grep -E "$2" "$1.bare.out"; }
is_refused() { ! succeeded "$1.alone" && grep -hEi -m 1 "$2" "$1".alone.{out,err}; }

is_repaired() {
  succeeded "$1.repaired" && cmp -s "$1".{bare,repaired}.out &&
    grep -m 1 'async -> pool' "$1.repaired.err"
}

failures=0

# Usage: expect RUN CHECK...
expect() {
  local evidence
  if evidence=$("${@:2}"); then
    echo "ok: $1: ${evidence%%$'\n'*}"
  else
    echo "FAILED: $1: exit status $(<"$1.status")"
    tail --quiet --lines=6 "$1.out" "$1.err"
    failures=$((failures + 1))
  fi
}

# Usage: judge NAME OUTPUT_PATTERN REFUSAL_PATTERN
judge() {
  expect "$1.bare" works "$1" "$2"
  expect "$1.alone" is_refused "$1" "$3"
  expect "$1.repaired" is_repaired "$1"
}

(($# == 1)) || { echo "usage: ${0##*/} FOLDER" >&2; exit 2; }
for file in '*.whl' '*.tar.gz' "${runtimes[@]/#/runtime-}"; do
  compgen -G "$1/$file" >/dev/null || fail "$1 has no $file; make it with scripts/release-kit"
done

scratch=$(mktemp -d) || exit
trap 'rm -rf "$scratch"' EXIT
cp -r --no-preserve=mode "$1/." "$scratch" && cd "$scratch" && chmod +x runtime-*/program || exit
unset LD_PRELOAD "${!POOLSHIM_@}"
ulimit -c 0

mkdir tarball
tar -xf ./*.tar.gz -C tarball --strip-components=1 || fail "the tarball cannot be unpacked"
for runtime in "${runtimes[@]}"; do start_runtime "$runtime"; done
python3 -m pip install --no-index --disable-pip-version-check --target wheel ./*.whl >pip.out 2>&1 ||
  cat pip.out
start_pytorch
wait

for runtime in "${runtimes[@]}"; do
  judge "$runtime" "^runtime $runtime: all results are right$" \
    "^runtime $runtime: cudaMallocAsync failed with cudaErrorNotSupported$"
done
judge pytorch '^19 0x' support
cmp tarball/lib/libpoolshim.so "$(wheel/bin/poolshim --library)" ||
  fail "the wheel does not hold the tarball's library"
echo "ok: the wheel and the tarball hold the same library"
((failures == 0))
