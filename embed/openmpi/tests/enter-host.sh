#!/bin/sh
# Stands in for ssh: `enter-host.sh HOST COMMAND...` runs the command on this machine, under that
# host name and with process ids of its own. As with ssh, no setting is inherited.
set -eu
host=$1
shift
for name in $(env | sed -n 's/^\(TAGLANE_[A-Z_]*\)=.*/\1/p'); do
    unset "$name"
done
exec unshare --user --map-root-user --uts --pid --fork --kill-child --mount-proc \
    sh -c "hostname $host && $*"
