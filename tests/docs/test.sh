#!/bin/bash
# Runs the code in the manual, against an installed copy. splice.py says how a block gets here.
# Usage: test.sh TARGET-DIRECTORY MAKE...
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
# shellcheck source=tests/install/expect.sh
. "$checkout/tests/install/expect.sh"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
target=$(realpath "$1")
"$checkout/tests/docs/splice.py" "$scratch" "$target/docs/cargo.json"

# The README's first command relies on cargo choosing this binary.
(cd "$checkout" && cargo run --locked --quiet -- --version) | grep '^taglane [0-9]'

# Installing may build other features of the same crates, so this comes first.
rustc --edition 2024 -D warnings -A unused -C strip=debuginfo "@$scratch/rustc-arguments" \
    "$scratch/pages.rs" -o "$scratch/pages-rust"

# The pages install in $HOME/.local.
prefix=$scratch/.local
"${@:2}" -C "$checkout" install PREFIX="$prefix" FFLAGS=-O0
cd "$scratch"
export PATH=$prefix/bin:$PATH PKG_CONFIG_PATH=$prefix/lib/pkgconfig LD_LIBRARY_PATH=$prefix/lib
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1

expect 0 '^the pages passed$' taglane run -n 2 -- ./pages-rust

read -ra flags <<<"-Wall -Wextra -Werror $(pkg-config --cflags --libs taglane-fortran)"
mpicc -fopenmp pages.c -o pages-c "${flags[@]}"
expect 0 '^the pages passed$' taglane run -n 2 -- ./pages-c
expect 0 '^the pages passed$' mpirun -n 2 ./pages-c mpi

gfortran -std=f2018 pages.f90 -o pages-fortran "${flags[@]}"
expect 0 '^the pages passed$' taglane run -n 2 -- ./pages-fortran
gfortran -std=f2018 pages.ring.f90 -o pages-ring "${flags[@]}"
timeout -k 5 120 taglane run -n 3 -- ./pages-ring

HOME=$scratch CHECKOUT=$checkout BUILT=$target/debug/taglane timeout -k 5 240 bash -euo pipefail pages.sh
echo 'docs: passed'
