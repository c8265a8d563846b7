#!/bin/sh
# Installs the missing packages of a list (by default debian-packages.txt). Without apt it only
# names them.
set -eu

list=${1:-$(dirname "$0")/debian-packages.txt}
wanted=$(sed 's/#.*//' "$list")

if ! command -v dpkg-query >/dev/null || ! command -v apt-get >/dev/null; then
    echo "This system has no apt. The tests need its equivalents of these Debian packages:" >&2
    echo "$wanted" | xargs echo " " >&2
    exit 0
fi

set --
for package in $wanted; do
    if ! dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed; then
        set -- "$@" "$package"
    fi
done
[ $# -gt 0 ] || exit 0

if [ "$(id -u)" -eq 0 ]; then
    as_root() { "$@"; }
elif command -v sudo >/dev/null; then
    as_root() { sudo "$@"; }
else
    echo "The tests need more packages. As root, run: apt-get install $*" >&2
    exit 1
fi

echo "Installing $*"
# One unreachable source fails the update, though the others may have all that is needed.
as_root apt-get update -qq || echo "apt-get update failed; trying the lists at hand" >&2
as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
