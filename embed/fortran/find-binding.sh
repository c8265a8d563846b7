#!/bin/sh
# Prints the path of a Fortran compiler's own ISO_Fortran_binding.h, or fails.
# Usage: find-binding.sh COMPILER
set -eu
header=ISO_Fortran_binding.h
program=$(command -v "$1")
top=$(dirname "$(realpath "$program")")/..

# Other compilers answer this question with the header of the GCC beside them.
own=
if "$1" --version 2>/dev/null | grep -q 'GNU Fortran'; then
    own=$("$1" -print-file-name=include/$header)
fi
for path in "$own" "$top/include/flang/$header" "$top/include/$header" \
    "$top/opt/compiler/include/$header"; do
    if [ -f "$path" ]; then
        echo "$path"
        exit 0
    fi
done
exit 1
