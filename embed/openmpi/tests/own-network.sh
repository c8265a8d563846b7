#!/bin/sh
# Runs a command in a network of its own. PRRTE cannot be kept to loopback, and its daemons need an
# interface besides, so this one has a pair that leads nowhere.
set -eu
# shellcheck disable=SC2016 # The inner shell expands it.
exec unshare --user --map-root-user --net --mount sh -ec '
    mount -t sysfs sysfs /sys
    ip link add near type veth peer name far
    ip address add 192.0.2.1/24 dev near
    for link in lo near far; do ip link set "$link" up; done
    exec "$@"' - "$@"
