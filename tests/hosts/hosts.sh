# shellcheck shell=bash
# Two hosts in one machine. Each has its own network, hostname, IPC and /dev/shm, and a veth pair
# called `wire` joins them. The caller first goes inside namespaces of its own.

# isolate SUITE UNSHARE-OPTION COMMAND...: becomes the command, in namespaces with no way out that
# end with it.
isolate() {
    local outer=(unshare "$2" --net --uts --mount --pid --fork --kill-child --mount-proc) why
    local probe='mount -t sysfs sysfs /sys && ip link add wire type veth peer name other'
    type unshare nsenter ip hostname >/dev/null
    if ! why=$("${outer[@]}" sh -c "$probe" 2>&1); then
        echo "$1: SKIPPED, since this user cannot make namespaces joined by veth: $why"
        exit 0
    fi
    exec "$(dirname "${BASH_SOURCE[0]}")/../../scripts/test-env.sh" "${outer[@]}" "${@:3}"
}

# The process that holds each host's namespaces.
holders=()

# on HOST COMMAND...
on() {
    nsenter --target "${holders[$1]}" --net --uts --ipc --mount "${@:2}"
}

# eventually SECONDS COMMAND...
eventually() {
    local deadline=$((SECONDS + $1))
    until "${@:2}"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.05
    done
}

is_holding() {
    [[ $(<"/proc/$1/comm") == sleep ]]
}

is_up() {
    [[ $(on "$1" ip link show wire) == *'state UP'* ]]
}

# make_hosts HOSTNAME HOSTNAME
make_hosts() {
    local host names=("$@")
    ((${#holders[@]} == 0)) || kill "${holders[@]}"
    for host in 0 1; do
        unshare --net --uts --ipc --mount sleep infinity &
        holders[host]=$!
        disown
        eventually 30 is_holding "${holders[host]}"
        on "$host" hostname "${names[host]}"
        on "$host" mount -t tmpfs tmpfs /dev/shm
        # UCX finds interfaces in /sys, which shows the network of whoever mounted it.
        on "$host" mount -t sysfs sysfs /sys
        on "$host" ip link set lo up
    done
    on 0 ip link add wire type veth peer name wire netns "${holders[1]}"
    for host in 0 1; do
        on "$host" ip address add "192.0.2.$((host + 1))/24" dev wire
        on "$host" ip link set wire up
    done
    eventually 30 is_up 0
    eventually 30 is_up 1
}

# across [NAME=VALUE...] PROGRAM...: ranks 0 and 1 on host 0, and 2 and 3 on host 1.
across() {
    # shellcheck disable=SC2016 # Each rank's own shell expands these.
    local enter='[ "$TAGLANE_RANK" -lt 2 ] && holder=$1 || holder=$2; shift 2
        exec nsenter --target "$holder" --net --uts --ipc --mount env "$@"'
    timeout 60 "${taglane:?}" run -n 4 --keep-going -- sh -c "$enter" - "${holders[@]}" "$@"
}
