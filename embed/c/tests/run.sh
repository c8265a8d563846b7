#!/bin/bash
# Installs taglane, and builds and runs C programs against that copy, outside the checkout.
# Usage: run.sh MAKE...
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=tests/install/expect.sh
. "$source/../../tests/install/expect.sh"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
prefix=$scratch/prefix

# Staged and then moved, as a package is.
"$@" install-c install-openmpi DESTDIR="$scratch/stage" PREFIX="$prefix"
test ! -e "$prefix"
mv "$scratch/stage$prefix" "$prefix"
cd "$scratch"
export PATH=$prefix/bin:$PATH PKG_CONFIG_PATH=$prefix/lib/pkgconfig LD_LIBRARY_PATH=$prefix/lib

read -ra cflags <<<"-Wall -Wextra -Werror -pedantic $(pkg-config --cflags taglane)"
read -ra shared <<<"$(pkg-config --libs taglane)"
read -ra static <<<"$(pkg-config --libs --static taglane | sed 's/-ltaglane/-l:libtaglane.a/')"
cp "$source/examples/ring.c" .
cc -std=c99 "${cflags[@]}" ring.c -o ring "${shared[@]}"
cc -std=c99 "${cflags[@]}" ring.c -o ring-static "${static[@]}"
c++ -std=c++11 "${cflags[@]}" -x c++ ring.c -o ring-c++ "${shared[@]}"
cc -std=gnu99 -g -pthread "${cflags[@]}" "$source"/tests/cases/*.c -o cases "${shared[@]}"
cc -std=gnu99 -pthread "${cflags[@]}" "$source"/tests/cases/{harness,endings}.c -o cases-static \
    "${static[@]}"

expect 0 "^taglane $(pkg-config --modversion taglane)$" taglane --version
expect 0 'NEEDED.*libtaglane\.so\.0' readelf -d ring
expect 0 '^1 ranks passed a total of 512000$' ./ring
expect 0 '^4 ranks passed a total of 5120000$' taglane run -n 4 -- ./ring
expect 0 '^2 ranks passed a total of 1536000$' taglane run -n 2 -- ./ring-c++
expect 0 '^2 ranks passed a total of 1536000$' \
    env -u LD_LIBRARY_PATH taglane run -n 2 -- ./ring-static
expect 1 'ring: TAGLANE_SPIN="soon" is not valid' env TAGLANE_SPIN=soon ./ring

# The library exports the header's functions and nothing else, and the cases call each of them.
symbols() { nm -D "$@" | awk '{ print $NF }' | sort; }
declared=$(grep -v '^ *//' prefix/include/taglane.h | grep -o 'taglane_[a-z_]*(' | tr -d '(' | sort)
diff <(echo "$declared") <(symbols --defined-only "$prefix/lib/libtaglane.so")
diff <(echo "$declared") <(symbols --undefined-only cases | grep '^taglane_')

passed='^[0-9]+ passed$'
expect 0 "$passed" env TAGLANE_TRANSPORTS=shm taglane run -n 3 -- ./cases
expect 0 "$passed" env TAGLANE_TRANSPORTS=ucx UCX_TLS=tcp taglane run -n 2 -- ./cases
expect 0 "$passed" ./cases threads_are_ranks
for script in threads_share_a_worker a_progress_thread_serves_every_thread an_exit_closes_a_progress_thread; do
    for transport in shm ucx; do
        expect 0 "$passed" env TAGLANE_TRANSPORTS=$transport UCX_TLS=tcp taglane run -n 2 -- ./cases $script
    done
done
expect 0 "$passed" taglane run -n 2 -- ./cases a_shared_communicator_takes_an_allocator
expect 0 '^closed at exit$' taglane run -n 2 -- ./cases exits_leave_the_worker_alone
for transport in shm ucx ofi; do
    expect 0 "$passed" env TAGLANE_TRANSPORTS=$transport UCX_TLS=tcp TAGLANE_OFI_PROVIDER=tcp \
        taglane run -n 2 -- ./cases an_exit_delivers_queued_sends
done
expect 0 "$passed" taglane run -n 2 -- ./cases-static an_exit_delivers_queued_sends
for cases in ./cases ./cases-static; do
    expect 0 "$passed" taglane run -n 2 -- $cases an_exit_delivers_a_send_from_the_frame_that_calls_it
done
expect 7 "$passed" taglane run -n 3 --keep-going -- ./cases a_failing_exit_ends_a_collective_call
expect 0 'with a transfer or window on its stack' ./cases an_exit_leaves_an_ended_stack_alone
expect 7 'exited with code 7' taglane run -n 1 -- ./cases an_exit_inside_a_call_is_safe
expect 7 'exited with code 7' taglane run -n 1 -- ./cases an_exit_on_another_thread_is_safe

mpirun=(mpirun --allow-run-as-root --oversubscribe)
expect 0 '^2 ranks passed' "${mpirun[@]}" -n 2 ./ring
expect 0 "$passed" "${mpirun[@]}" -n 2 ./cases a_worker_with_options_opens
expect 0 "$passed" "${mpirun[@]}" -n 2 ./cases an_exit_closes_a_progress_thread
expect 0 '^1 ranks passed' "${mpirun[@]}" -n 1 ./ring

expect 137 'rank 0 carried on' taglane run -n 3 --keep-going -- ./cases a_killed_rank_is_named
also 'rank 1 carried on'
also "$passed"

expect 0 'stalled for .* rank 0 of 2' taglane run -n 2 -- ./cases a_stall_is_reported
also 'waiting for tag 7 from rank 1; rank 1 sent tag 8'

expect 0 'taglane stats: rank=1 transport=shm .*received_messages=1000 ' \
    env TAGLANE_STATS=1 TAGLANE_TRACE=trace taglane run -n 2 -- ./ring
expect 0 'trace\.json' taglane trace trace
expect 0 '^2001 arrows$' python3 -c '
import json
events = json.load(open("trace/trace.json"))
starts, ends = ({e["bind_id"] for e in events if flow in e} for flow in ("flow_out", "flow_in"))
print(len(starts & ends), "arrows")'

# Valgrind cannot see what another process writes, so ranks copy only through their rings.
expect 0 "$passed" env TAGLANE_SHM_CMA=off taglane run -n 2 -- \
    valgrind -q --error-exitcode=9 --leak-check=full --errors-for-leak-kinds=definite ./cases

# A warm loop allocates nothing. A longer one may only have seen a timer fire for the first time.
allocations() { sed -En 's/,//g; s/.*total heap usage: ([0-9]+) allocs.*/\1/p' output; }
expect 0 "$passed" env STEPS=2000 valgrind ./cases a_warm_loop
fewer=$(allocations)
expect 0 "$passed" env STEPS=4000 valgrind ./cases a_warm_loop
[ "$(allocations)" -lt $((fewer + 20)) ] || fail "the shorter loop made only $fewer allocations"

# The installed command finds the installed component, and the links lead to it.
test "$prefix/lib/taglane/mca_mpool_taglane.so" -ef "$prefix/lib/taglane/mca_pml_taglane.so"
test "$prefix/lib/taglane/mca_coll_taglane.so" -ef "$prefix/lib/taglane/mca_pml_taglane.so"
mpicc -Wall -Wextra -Werror -x c - -o barrier <<'END'
#include <mpi.h>
int main(void) { return MPI_Init(0, 0) || MPI_Barrier(MPI_COMM_WORLD) || MPI_Finalize(); }
END
expect 0 'taglane stats: rank=1 transport=shm' \
    env TAGLANE_STATS=1 taglane mpirun --allow-run-as-root --oversubscribe -n 2 ./barrier
