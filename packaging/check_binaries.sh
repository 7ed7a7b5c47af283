#!/usr/bin/env bash
# Usage: check_binaries.sh FOLDER GLIBC_VERSION
# Fails unless each program and library under FOLDER runs wherever that glibc does: it needs no newer
# symbol, no other library and no run path.
set -euo pipefail
export LC_ALL=C

(($# == 2)) || { echo "usage: ${0##*/} FOLDER GLIBC_VERSION" >&2; exit 2; }
folder=$1 oldest=GLIBC_$2

problems_of() {
  local dynamic needed
  dynamic=$(readelf --dynamic "$1")
  sed -n 's/.*(R\(UN\)\?PATH).*\[\(.*\)\]/has the run path \2/p' <<<"$dynamic"
  sed -n 's/.*(NEEDED).*\[\(.*\)\]/needs \1/p' <<<"$dynamic" |
    sed -E '/^needs (lib(c|m|dl|pthread|rt)\.so|ld-linux)/d'
  # Names such as GLIBC_PRIVATE and GLIBC_ABI_DT_RELR sort after every number.
  readelf --version-info "$1" | sed -n 's/.* Name: \(GLIBC_[^ ]*\) .*/\1/p' | sort -uV |
    while read -r needed; do
      printf '%s\n' "$needed" "$oldest" | sort -CV || echo "needs $needed"
    done
}

count=0 status=0
while IFS= read -rd '' file; do
  cmp -sn 4 "$file" <(printf '\177ELF') || continue
  count=$((count + 1))
  problems=$(problems_of "$file")
  [[ -n $problems ]] || continue
  echo "${file#"$folder"/} ${problems//$'\n'/, }" >&2
  status=1
done < <(find "$folder" -type f -print0)

((count > 0)) || { echo "there is no binary in $folder" >&2; exit 1; }
((status == 0)) || exit 1
echo "${folder##*/}: $count binaries need only $oldest"
