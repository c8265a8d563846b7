#!/bin/bash
# Jobs across two hosts made of namespaces: test.sh BUILD-DIRECTORY [CASE-PREFIX]
#
# Everything happens inside one outer set of namespaces with no way out, and ends with it.
set -euo pipefail

# shellcheck source=tests/hosts/hosts.sh
source "$(dirname "$0")/hosts.sh"
[[ ${1-} == --inside ]] || isolate hosts --map-root-user "$0" --inside "$(realpath "$1")" "${2-}"

taglane=$2/taglane
heat=$2/examples/heat
cg=$2/examples/cg
chatter=$2/examples/chatter
prefix=$3

# The hosts choose their own interfaces, as a user's would.
unset UCX_NET_DEVICES FI_TCP_IFACE
# Each host covers /dev/shm with its own, but both can see this.
mount -t tmpfs tmpfs /run
log=/run/log

fail() {
    printf 'FAILED: %s\n' "$1"
    cat "$log"
    exit 1
}

expect() {
    grep -Eq -- "$1" "$log" || fail "no line matches: $1"
}

succeeds() {
    "$@" >"$log" 2>&1 || fail "exit code $?"
}

# expect_both NETWORK RANK...: each used shared memory and the network, and left no file behind.
expect_both() {
    for rank in "${@:2}"; do
        expect "rank=$rank transport=shm "
        expect "rank=$rank transport=$1 "
    done
    [[ -z $(on 0 ls -A /dev/shm)$(on 1 ls -A /dev/shm) ]] || fail 'a file is left in /dev/shm'
}

# Each case begins with the value of TAGLANE_TRANSPORTS, and the network that it should lead to.

cg_finds_its_solution() {
    succeeds across TAGLANE_TRANSPORTS="$1" "$cg"
    expect 'on 4 ranks, step [0-9]+ matches the solution'
}

heat_gives_the_serial_result() {
    succeeds across TAGLANE_TRANSPORTS="$1" TAGLANE_STATS=1 "$heat"
    expect 'on 2x2 ranks match the serial run bit for bit'
    expect_both "$2" 0 1 2 3
}

wildcards_span_both_transports() {
    succeeds across TAGLANE_TRANSPORTS="$1" TAGLANE_STATS=1 "$chatter"
    expect_both "$2" 0 1 2 3
}

one_hostname_is_not_one_host() {
    make_hosts twin twin
    wildcards_span_both_transports "$@"
}

all_are_ready() {
    [[ $(grep -c ready "$log") == 4 ]]
}

# The third argument says whether the link is `busy` or `idle` when it is cut. With a fourth, it is
# cut before any rank has used it.
a_cut_link_names_the_peer() {
    : >"$log"
    rm -f /run/cut
    across TAGLANE_TRANSPORTS="$1" TAGLANE_PEER_TIMEOUT=2s "$chatter" "$3" ${4:+/run/cut} \
        >>"$log" 2>&1 &
    eventually 60 all_are_ready || fail 'the ranks did not start'
    on 1 ip link set wire down
    touch /run/cut
    local cut=$SECONDS code=0
    wait $! || code=$?
    ((code == 1)) || fail "exit code $code"
    # Only a job that has kept the default timeout of 30 s takes this long.
    ((SECONDS - cut < 25)) || fail "it took $((SECONDS - cut)) s"
    for rank in 0 1 2 3; do
        expect "rank $rank stopped: rank $(((rank + 2) % 4)) is gone"
    done
}

no_common_transport_lists_what_was_tried() {
    # shellcheck disable=SC2016 # Each rank's own shell expands these.
    local choose='[ "$TAGLANE_RANK" -lt 2 ] && list=shm,ucx || list=shm,ofi
        TAGLANE_TRANSPORTS=$list exec "$0"'
    ! across sh -c "$choose" "$chatter" >"$log" 2>&1 || fail 'the job succeeded'
    expect 'rank 2 is unreachable: shm: .*hostname differs; ucx: it is not open on that rank'
    expect 'rank 0 is unreachable: ofi: it is not open on that rank; shm: .*hostname differs'
}

loopback_does_not_reach_another_host() {
    ! across UCX_NET_DEVICES=lo FI_TCP_IFACE=lo "$chatter" >"$log" 2>&1 || fail 'the job succeeded'
    expect 'rank 2 is unreachable: shm: .*; ucx: .*; ofi: .*loopback.*; utofu: .*; ugni: '
}

check_runs_between_hosts() {
    mkdir -p /run/shared
    local rank=(timeout 200 env PMI_SIZE=2) check=("$taglane" check --dir /run/shared)
    on 1 "${rank[@]}" PMI_RANK=1 "${check[@]}" &
    succeeds on 0 "${rank[@]}" PMI_RANK=0 "${check[@]}"
    wait $! || fail "rank 1 exited with $?"
    expect '^shm, not usable: .*hostname differs'
    expect '^ucx, 2 ranks on 2 hosts: .*wire'
    expect '^ofi, 2 ranks on 2 hosts: .*wire'
    expect ' 0 failed$'
}

ran=0
failed=0
run() {
    [[ $* == "$prefix"* ]] || return 0
    printf 'hosts: %s ... ' "$*"
    # Not in a condition, which would turn off `set -e` inside.
    (
        make_hosts left right
        trap 'kill "${holders[@]}"' EXIT
        "$@"
        echo ok
    ) &
    wait $! || failed=$((failed + 1))
    ran=$((ran + 1))
}

for choice in :ucx shm,ucx:ucx shm,ofi:ofi; do
    run heat_gives_the_serial_result "${choice%:*}" "${choice#*:}"
    run wildcards_span_both_transports "${choice%:*}" "${choice#*:}"
    run one_hostname_is_not_one_host "${choice%:*}" "${choice#*:}"
done
for network in ucx ofi; do
    for traffic in idle busy; do
        run a_cut_link_names_the_peer "shm,$network" "$network" "$traffic"
        run a_cut_link_names_the_peer "shm,$network" "$network" "$traffic" unused
    done
done
run cg_finds_its_solution shm,ucx
run no_common_transport_lists_what_was_tried
run loopback_does_not_reach_another_host
run check_runs_between_hosts

echo "hosts: $ran cases, $failed failed"
((ran > 0 && failed == 0))
