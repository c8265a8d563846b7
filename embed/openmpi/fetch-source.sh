#!/bin/sh
# Downloads Open MPI's source archive from a Debian release, through the mirror that apt uses:
# fetch-source.sh VERSION SUITE ARCHIVE
#
# apt works in a folder of its own, so the system's lists are left alone and root is not needed.
set -eu
# shellcheck disable=SC2016 # The field is apt's.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 2>/dev/null | head -n 1)
if [ -z "$mirror" ]; then
    echo "taglane: apt knows no Debian mirror; name Open MPI $1's archive in OPENMPI5_SOURCE" >&2
    exit 1
fi
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
mkdir -p "$folder/lists/partial" "$folder/none" "$(dirname "$3")"
: >"$folder/status"
echo "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $2 main" \
    >"$folder/sources.list"

private_apt() {
    (cd "$folder" && apt-get -qq -o Dir::Etc::sourcelist="$folder/sources.list" \
        -o Dir::Etc::sourceparts="$folder/none" -o Dir::State::lists="$folder/lists" \
        -o Dir::State::status="$folder/status" -o Dir::Cache="$folder" \
        -o APT::Sandbox::User="$(id -un)" "$@")
}
private_apt update
private_apt source --download-only --tar-only openmpi
mv "$folder/openmpi_$1.orig.tar.xz" "$3"
