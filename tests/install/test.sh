#!/bin/bash
# Installs taglane, moves the install, and uses it from CMake and Fortran outside the checkout.
# Usage: test.sh MAKE...
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
# shellcheck source=tests/install/expect.sh
. "$checkout/tests/install/expect.sh"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
make=("$@" --no-print-directory -C "$checkout")
fflags='-std=f2018 -pedantic -Wall -Wextra -Werror'
cd "$scratch"

# These two may build for longer than `expect` allows.
"${make[@]}" install PREFIX="$scratch/first" FFLAGS="$fflags"
"${make[@]}" install PREFIX="$scratch/bare" FC=no-fortran MPICC=no-mpi >output 2>&1 || fail 'a bare install'
also 'installed without the compiled Fortran module: no-fortran was not found'
also 'installed without the Open MPI component'
expect 0 'installed without the compiled Fortran module: .* refused it' \
    "${make[@]}" install-fortran PREFIX="$scratch/none" FFLAGS=--no-such-flag
expect 0 'installed without the Fortran module: .*Python' \
    "${make[@]}" install-fortran PREFIX="$scratch/none" PYTHON=no-python

prefix=$scratch/moved
mv first "$prefix"
mv bare 'bare and moved'
expect 1 '^0$' bash -c "grep -rlF '$scratch/first' moved | grep -c ."
export PATH=$prefix/bin:$PATH

# The manual pages and completions are there, and bash completes an option.
expect 0 'TAGLANE_TRANSPORTS' cat "$prefix/share/man/man1/taglane.1"
expect 0 'keep.-going' cat "$prefix/share/man/man1/taglane-run.1"
test -s "$prefix/share/zsh/site-functions/_taglane"
test -s "$prefix/share/fish/vendor_completions.d/taglane.fish"
# shellcheck disable=SC2016
expect 0 '^--keep-going$' bash -c '. "$0"; COMP_WORDS=(taglane run --k) COMP_CWORD=2
    _taglane taglane --k run; echo "${COMPREPLY[@]}"' "$prefix/share/bash-completion/completions/taglane"

# CMake's programs find the library with no LD_LIBRARY_PATH.
cp -r "$checkout/tests/install/project" .
cp "$checkout/embed/c/examples/ring.c" "$checkout/embed/fortran/examples/scale_rm.f90" project
expect 0 'Build files' cmake -S project -B build -DCMAKE_PREFIX_PATH="$prefix"
expect 0 'Built target scale_rm' cmake --build build --parallel 2
test ! -e build/taglane_fortran
expect 0 '100% tests passed' ctest --test-dir build
expect 0 '^2 ranks passed a total of 1536000$' taglane run -n 2 -- build/ring-c++
expect 0 '^2 ranks passed a total of 1536000$' taglane run -n 2 -- build/ring-static
expect 0 '^128 x 32 x 32: every cell is right' taglane run -n 9 -- build/scale_rm 2
mpirun=(mpirun --allow-run-as-root --oversubscribe)
expect 0 '^2 ranks passed a total of 1536000$' "${mpirun[@]}" -n 1 build/ring : -n 1 build/ring-c++
expect 0 'taglane stats: rank=1 .*halo_faces=[1-9]' env TAGLANE_STATS=1 "${mpirun[@]}" -n 2 build/scale_rm 1
also '^40 x 20 x 20: every cell is right'

# A project of Fortran alone builds the module from its source, where none was compiled for it.
mkdir alone
cp project/scale_rm.f90 alone
cat >alone/CMakeLists.txt <<'END'
cmake_minimum_required(VERSION 3.16)
project(alone Fortran)
find_package(taglane REQUIRED)
add_executable(scale_rm scale_rm.f90)
target_link_libraries(scale_rm PRIVATE taglane::fortran)
END
expect 0 'built from source' cmake -S alone -B alone/build -DCMAKE_PREFIX_PATH="$scratch/bare and moved"
expect 0 'Built target scale_rm' cmake --build alone/build --parallel 2
expect 0 'every cell is right' taglane run -n 2 -- alone/build/scale_rm 1

# Usage: request STATUS PATTERN ARGUMENTS-OF-FIND-PACKAGE
request() {
    mkdir -p asks
    printf 'cmake_minimum_required(VERSION 3.19)\nproject(asks NONE)\nfind_package(taglane %s REQUIRED)\n' \
        "$3" >asks/CMakeLists.txt
    expect "$1" "$2" cmake -S asks -B asks/build -DCMAKE_PREFIX_PATH="$prefix"
}
request 0 'Build files' '0.0.1...<99'
request 1 'compatible with requested version' 99
request 1 'enable Fortran before' 'COMPONENTS fortran'
request 1 'no component' 'COMPONENTS cobol'

export PKG_CONFIG_PATH=$prefix/lib/pkgconfig LD_LIBRARY_PATH=$prefix/lib
read -ra flags <<<"$fflags $(pkg-config --cflags --libs taglane-fortran)"
# Optimised, since the module must keep the compiler from caching what a peer writes.
gfortran -O2 "$checkout"/embed/fortran/tests/{harness,messages,collectives,memory,main}.f90 \
    -o cases -Wl,--wrap=malloc "${flags[@]}"
passed="^passed with taglane $(pkg-config --modversion taglane-fortran)$"
expect 0 "$passed" env TAGLANE_TRANSPORTS=shm taglane run -n 3 -- ./cases
expect 0 "$passed" env TAGLANE_TRANSPORTS=ucx UCX_TLS=tcp taglane run -n 2 -- ./cases
expect 1 'ERROR STOP taglane_send: .*1000' ./cases stop

# What would be a temporary cannot be given to a call that outlives it.
for buffer in 'a + 1' '(a)' 'a([3, 1])'; do
    cat >temporary.f90 <<END
use taglane
integer :: a(3)
type(taglane_request) :: request
call taglane_isend(taglane_comm(), $buffer, 0, 0, request)
end
END
    expect 1 'INTENT ?\(?=? ?OUT|INOUT' gfortran -fsyntax-only temporary.f90 "${flags[@]}"
done
echo 'install: passed'
