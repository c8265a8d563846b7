#!/bin/bash
# The same programs under real launchers: test.sh BUILD-DIRECTORY CASE-PREFIX LAUNCHER[=PREFIX]...
#
# launchers.sh has the launchers. PREFIX is where the MPI that goes with one is installed, unless
# that is on the path. Everything happens inside namespaces with no way out, and ends with them.
set -euo pipefail

source=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/hosts/hosts.sh
source "$source/../hosts/hosts.sh"
# shellcheck source=tests/launchers/launchers.sh
source "$source/launchers.sh"
if [[ $1 != --inside ]]; then
    user=--map-root-user
    if [[ ${*:3} == *slurm_* ]]; then
        ((EUID == 0)) || { echo "Slurm's daemons need root." >&2 && exit 1; }
        user=--ipc
    fi
    isolate launchers "$user" "$0" --inside "$(realpath "$1")" "${@:2}"
fi

build=$2 prefix=$3
taglane=$build/taglane
failing=$build/examples/failing
mount -t tmpfs tmpfs /run
mount -t sysfs sysfs /sys
ip link set lo up
hostname localhost
scratch=/run log=/run/log
export TMPDIR=$scratch
ulimit -c 0
# The hosts choose their own interfaces, as a user's would.
unset UCX_NET_DEVICES FI_TCP_IFACE OMPI_MCA_oob_tcp_if_include OMPI_MCA_btl_tcp_if_include
make_hosts left right
write_agent

ln -s "$build/libtaglane_c.so" "$scratch/libtaglane.so.0"
cflags=(-std=gnu11 -Wall -Wextra -Werror)
library=(-I "$source/../../embed/c/include" "$scratch/libtaglane.so.0" "-Wl,-rpath,$scratch" -ldl)
cc "${cflags[@]}" -o "$scratch/steps" "$source/steps.c" "${library[@]}"

fail() {
    printf 'FAILED: %s\n' "$1"
    cat "$log"
    exit 1
}

also() {
    grep -Eq -- "$1" "$log" || fail "no line matches: $1"
}

# expect STATUS PATTERN COMMAND...: both are regular expressions.
expect() {
    local status=0
    timeout -k 5 120 "${@:3}" >"$log" 2>&1 </dev/null || status=$?
    [[ $status =~ ^($1)$ ]] || fail "exit status $status from ${*:3}"
    also "$2"
}

# The same, for a job of four ranks on the two hosts.
expect_across() {
    expect "$1" "$2" nsenter --target "${holders[0]}" --net --uts --ipc --mount \
        "${there[@]}" -n 4 env TAGLANE_STATS=1 "${@:3}"
}

rust_and_c_programs_run() {
    expect 0 '^rank 2 of 3: 1000 faces from rank 1$' "${here[@]}" -n 3 "$build/examples/ring"
    # A child that fails is no rank, and a second worker lives until an exit handler closes it.
    expect 0 '^3 ranks took every step$' "${here[@]}" -n 3 "$scratch/steps" TftTet
}

a_failing_rank_gives_the_job_its_status() {
    expect "7$or_killed" 'rank 1 gives up' "${here[@]}" -n 3 "$failing" returns
    expect "7$or_killed" 'rank 1 gives up' "${here[@]}" -n 3 "$failing" returns silent
    expect "7$or_killed" 'rank 1 gives up' "${here[@]}" -n 3 "$scratch/steps" Txt
    # Launchers differ in which signal they give as the status, and how.
    expect '6|9|15|134|137' '' "${here[@]}" -n 3 "$failing" aborts
}

a_rank_that_cannot_start_ends_the_job() {
    # shellcheck disable=SC2016 # Each rank's own shell expands these.
    local on_1='[ "${PMI_RANK-$PMIX_RANK}" != 1 ] || export "$1"; exec "$0" Tt'
    expect "1$or_killed" 'TAGLANE_SPIN="soon" is not valid' \
        "${here[@]}" -n 3 sh -c "$on_1" "$scratch/steps" TAGLANE_SPIN=soon
}

the_command_measures_and_checks() {
    expect 0 '^coll-barrier +[0-9]' "${here[@]}" -n 2 "$taglane" bench coll-barrier
    [[ $(grep -c barrier "$log") == 1 ]] || fail 'there were several jobs'
    # The checks are long, and the command's own tests run them under Open MPI.
    if [[ $name == openmpi ]]; then
        expect 1 '^ugni, not usable' "${here[@]}" -n 2 "$taglane" check ugni
        [[ $(grep -c '^ugni, not usable' "$log") == 1 ]] || fail 'there were several jobs'
        return
    fi
    expect 0 '^shm, 2 ranks on 1 host' "${here[@]}" -n 2 "$taglane" check shm
    also ' 0 failed$'
}

# Each word is a list of steps.
mpi_starts_and_ends_in_the_order() {
    for steps in "$@"; do
        expect 0 '^2 ranks took every step$' "${here[@]}" -n 2 "$scratch/steps-mpi" "$steps"
    done
}

an_interpreter_loads_mpi_after_a_worker() {
    local mpi
    mpi=$(ldd "$scratch/steps-mpi" | awk '/libmpi.so/ { print $3 }')
    expect 0 'both have run' "${here[@]}" -n 2 python3 "$source/late_mpi.py" \
        "$scratch/libtaglane.so.0" "$mpi"
}

a_deeply_bound_mpi_is_loaded_after_a_worker() {
    expect 0 '^2 ranks took every step$' "${here[@]}" -n 2 \
        env LATE_MPI="$bin../lib/libmpi.so.40" "$scratch/steps" TLt
}

a_shell_of_one_rank_starts_prterun() {
    expect 0 '^2 ranks took every step$' "${here[@]}" -n 1 "$bin"prterun --allow-run-as-root \
        --map-by :oversubscribe --bind-to none -n 2 "$scratch/steps" Tt
}

programs_span_two_hosts() {
    expect_across 0 '^rank 2 of 4: 1000 faces from rank 1$' "$build/examples/ring"
    expect_across 0 '^4 ranks took every step$' "$scratch/steps" Tt
    for rank in 0 1 2 3; do
        also "rank=$rank transport=shm "
        also "rank=$rank transport=ucx "
    done
}

# In the first order a worker fetches addresses after MPI has ended. Open MPI's launchers are slowed
# down, so that they miscount every rank that disconnects.
mpi_starts_and_ends_on_two_hosts() {
    local there=("${there[@]}")
    if [[ $name == openmpi ]]; then
        cc "${cflags[@]}" -shared -fPIC -o "$scratch/slow.so" "$source/slow_server.c" -ldl
        there=(env "LD_PRELOAD=$scratch/slow.so" "${there[@]}")
    fi
    for steps in "$@"; do
        expect_across 0 '^4 ranks took every step$' "$scratch/steps-mpi" "$steps"
    done
}

a_launcher_that_offers_neither_is_refused() {
    expect 1 'neither PMIx nor PMI-1' "${here[@]}" "$1" -n 2 "$scratch/steps" Tt
    ! grep -q 'took every step' "$log" || fail 'a task ran alone'
}

wrong_answers_of_pmix_are_errors() {
    local flags
    read -ra flags <<<"$(pkg-config --cflags-only-I pmix | sed 's/-I/-isystem /g')"
    cc "${cflags[@]}" "${flags[@]}" -shared -fPIC -o "$scratch/wrong.so" "$source/wrong_pmix.c"
    wrong() {
        expect 1 "$2" env PMIX_NAMESPACE=job PMIX_SERVER_URI4=unused TAGLANE_TEST_WRONG="$1" \
            TAGLANE_PMIX_LIB="$scratch/wrong.so" "$scratch/steps" Tt
    }
    wrong init 'PMIx_Init failed with UNREACHABLE'
    wrong name 'did not join that job'
    wrong rank 'no size for the job that is above this rank, 2'
    wrong size 'no size for the job'
    wrong fence 'PMIx_Fence failed with an unknown error'
    wrong bytes 'another process has joined the job as rank 0'
    for answer in null start; do
        wrong "$answer" 'something else than the bytes that rank 0 stored'
    done
    also '^abort with 1: rank 0 exited with status 1$'
}

ran=0
failed=0
run() {
    [[ $* == "$prefix"* ]] || return 0
    printf 'launchers: %s: %s ... ' "${launcher/=*\//=}" "$*"
    local began=${EPOCHREALTIME/[.,]/}
    # Not in a condition, which would turn off `set -e` inside.
    (
        "$@"
        echo "ok ($(((${EPOCHREALTIME/[.,]/} - began) / 1000)) ms)"
    ) &
    wait $! || failed=$((failed + 1))
    ran=$((ran + 1))
}

for launcher in "${@:4}"; do
    name=${launcher%%=*} bin=
    [[ $launcher != *=* ]] || bin=${launcher#*=}/bin/
    # Slurm's PMI-2 plug-in takes no status and kills the job, and srun prefers a signal to a status.
    [[ $name == slurm_pmi2 ]] && or_killed='|137' || or_killed=
    orders_with_sessions=()
    "use_$name"
    run rust_and_c_programs_run
    if [[ $name == taglane ]]; then
        # The command's own tests have the rest.
        run wrong_answers_of_pmix_are_errors
        continue
    fi
    OMPI_CC=cc MPICH_CC=cc "$bin"mpicc "${cflags[@]}" -DWITH_MPI -o "$scratch/steps-mpi" \
        "$source/steps.c" "${library[@]}" ${bin:+"-Wl,-rpath,$bin../lib"}
    run a_failing_rank_gives_the_job_its_status
    run a_rank_that_cannot_start_ends_the_job
    run the_command_measures_and_checks
    run mpi_starts_and_ends_in_the_order MTmt TMtm TtMm MmTt
    run an_interpreter_loads_mpi_after_a_worker
    if [[ $name == openmpi && -x ${bin}prterun ]]; then
        run a_deeply_bound_mpi_is_loaded_after_a_worker
        run a_shell_of_one_rank_starts_prterun
    fi
    case $name in
    hydra) run a_launcher_that_offers_neither_is_refused -pmi-port ;;
    slurm_pmix) run a_launcher_that_offers_neither_is_refused --mpi=none ;;
    esac
    ((${#there[@]} != 0)) || continue
    run programs_span_two_hosts
    run mpi_starts_and_ends_on_two_hosts TMmt MmTt "${orders_with_sessions[@]}"
done

echo "launchers: $ran cases, $failed failed"
((ran > 0 && failed == 0))
