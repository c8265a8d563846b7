#!/bin/bash
# Checks the ways in which users get taglane, on a copy of the source.
# Usage: test.sh TARGET-DIRECTORY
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

cd "$scratch"
"$cargo" install --locked --root prefix --git "file://$scratch/source" taglane-cli
export PATH=$scratch/prefix/bin:$PATH
taglane info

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
timeout -k 5 120 taglane run -n 3 -- "$CARGO_TARGET_DIR/debug/app" | sort >output
diff output - <<END
rank 0 of 3: 1000 faces from rank 2
rank 1 of 3: 1000 faces from rank 0
rank 2 of 3: 1000 faces from rank 1
END

# Cargo caches the crates that it unpacks here by this path and their version, so the path is new.
cd source
"$cargo" package --locked --workspace --target-dir "$scratch/packages"

# The archive builds with no network and an empty cargo home, and its install passes the tests.
archive=$(make --silent --no-print-directory dist | tail -n 1)
mkdir "$scratch/unpacked" "$scratch/cargo-home"
tar -C "$scratch/unpacked" --strip-components 1 -xf "$archive"
cd "$scratch/unpacked"
CARGO_HOME=$scratch/cargo-home CARGO_NET_OFFLINE=true CARGO_TARGET_DIR=target \
    make test-install PROFILE=release
echo 'packaging: passed'
