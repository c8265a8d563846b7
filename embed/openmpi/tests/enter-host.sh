#!/bin/sh
# Stands in for ssh: `enter-host.sh HOST COMMAND...` runs the command on this machine, under that
# host name and with process ids of its own.
set -eu
host=$1
shift
exec unshare --user --map-root-user --uts --pid --fork --kill-child --mount-proc \
    sh -c "hostname $host && $*"
