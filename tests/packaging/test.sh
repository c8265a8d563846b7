#!/bin/bash
# Checks the ways in which users get taglane, on a copy of the source.
# Usage: test.sh TARGET-DIRECTORY [archive] [git] [crates]
set -euo pipefail
cargo=${CARGO:-cargo}
CARGO_TARGET_DIR=$(realpath -m "$1")
export CARGO_TARGET_DIR CARGO_INCREMENTAL=0
checkout=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

mkdir "$scratch/source"
cd "$scratch/source"
tar -C "$checkout" --exclude=.git --exclude=target --exclude-caches-all -c . | tar -x
git init --quiet
git add --all
git -c user.name=test -c user.email=test@example.invalid -c commit.gpgSign=false \
    commit --quiet --message 'Copy the source'

# The archive is the same each time. It builds with no network and an empty cargo home, and its
# install passes the tests.
test_archive() {
    local archive
    archive=$(make --silent --no-print-directory dist | tail -n 1)
    mv "$archive" "$scratch/first.tar.gz"
    touch Cargo.lock
    make --silent --no-print-directory dist
    cmp "$scratch/first.tar.gz" "$archive"
    mkdir "$scratch/unpacked" "$scratch/cargo-home"
    tar -C "$scratch/unpacked" --strip-components 1 -xf "$archive"
    CARGO_HOME=$scratch/cargo-home CARGO_NET_OFFLINE=true CARGO_TARGET_DIR=target \
        make -C "$scratch/unpacked" test-install PROFILE=release
}

# Cargo installs the command from a repository, and a program depends on the library there.
test_git() {
    cd "$scratch"
    "$cargo" install --locked --root prefix --git "file://$scratch/source" taglane-cli
    prefix/bin/taglane info

    mkdir -p app/src
    cp source/pml/examples/ring.rs app/src/main.rs
    cat >app/Cargo.toml <<END
[package]
name = "app"
edition = "2024"

[dependencies]
taglane = { git = "file://$scratch/source" }
END
    "$cargo" build --manifest-path app/Cargo.toml
    timeout -k 5 120 prefix/bin/taglane run -n 3 -- "$CARGO_TARGET_DIR/debug/app" | sort >output
    diff output - <<END
rank 0 of 3: 1000 faces from rank 2
rank 1 of 3: 1000 faces from rank 0
rank 2 of 3: 1000 faces from rank 1
END
}

# Each crate that may be published builds from its own package. The others share files across folders.
test_crates() {
    local selection
    selection=$("$cargo" metadata --locked --no-deps --format-version 1 | python3 -c '
import json, sys
print(*("--package=" + it["name"] for it in json.load(sys.stdin)["packages"] if it["publish"] != []))')
    read -ra packages <<<"$selection"
    # Cargo caches the crates that it unpacks here by this path and their version, so the path is new.
    "$cargo" package --locked "${packages[@]}" --target-dir "$scratch/packages"
}

shift
[ $# -gt 0 ] || set -- archive git crates
for way; do
    cd "$scratch/source"
    "test_$way"
    echo "packaging: $way passed"
done
