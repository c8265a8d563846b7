#!/bin/bash
# Makes a source archive that holds every crate it needs, and so builds with no network.
# Usage: dist.sh ARCHIVE.tar.gz, from the top of the source
set -euo pipefail
archive=$(realpath -m "$1")
name=$(basename "$archive" .tar.gz)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch" "$archive.part"' EXIT
mkdir -p "$scratch/$name" "$(dirname "$archive")"

# An unpacked archive has no history, and may lie inside some other repository.
if [ -e .git ]; then
    time=$(git log -1 --format=%ct)
    git ls-files -z | tar --null --ignore-failed-read -T - -c | tar -x -C "$scratch/$name"
else
    time=$(stat -c %Y Cargo.lock)
    tar --exclude=./target --exclude=./fuzz/{target,corpus,artifacts} --exclude=__pycache__ -c . |
        tar -x -C "$scratch/$name"
fi

cd "$scratch/$name"
if [ ! -d vendor ]; then
    # It prints the configuration that makes cargo use the copies.
    "${CARGO:-cargo}" vendor --locked --respect-source-config --versioned-dirs --sync fuzz/Cargo.toml \
        >../sources.toml 2>../log || { cat ../log >&2 && exit 1; }
    { echo && cat ../sources.toml; } >>.cargo/config.toml
fi

# The same source gives the same bytes.
tar -C .. --sort=name --mtime="@${SOURCE_DATE_EPOCH:-$time}" --owner=0 --group=0 --numeric-owner \
    --mode=u+rw,go=rX -c "$name" | gzip -n >"$archive.part"
mv "$archive.part" "$archive"
echo "$archive"
