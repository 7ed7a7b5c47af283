#!/usr/bin/env bash
# Usage: unchanged.sh SHIM PROGRAM
# A program that never uses CUDA behaves the same with the shim preloaded, even with options that
# would stop it or make it talk if the shim started.
set -euo pipefail
shim=$1 program=$2
command -v "$program" >/dev/null || { echo "$program is not installed"; exit 77; }
here=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

run() {
  case $program in
    bash) bash -c 'ls / | sort | (wc -l >/dev/null); exec env echo ran' ;;
    git) git init --quiet "$scratch/$1" && git -C "$scratch/$1" status --short && echo ran ;;
    python3) python3 -c 'import ctypes, json, subprocess
assert ctypes.CDLL(None).getpid() > 0 and not hasattr(ctypes.CDLL(None), "cuInit")
subprocess.run(["echo", "ran"], check=True)' ;;
    node) node -e 'process.stdout.write(require("child_process").execSync("echo ran"))' ;;
    java)
      if java --list-modules | grep '^jdk.compiler' >/dev/null; then
        java "$here/Ran.java"
      else
        java -version && echo ran
      fi
      ;;
  esac
}

bare=$(run bare 2>&1)
grep -qx ran <<<"$bare"
shimmed=$(LD_PRELOAD=$shim POOLSHIM_LOG=$scratch/log POOLSHIM_LOG_LEVEL=call run shimmed 2>&1)
diff <(echo "$bare") <(echo "$shimmed")
[[ ! -e $scratch/log ]]
misspelt=$(LD_PRELOAD=$shim POOLSHIM_MODE=fats run misspelt 2>&1)
diff <(echo "$bare") <(echo "$misspelt")
