#!/bin/bash
# Links the command and the C library against glibc 2.17, and runs the command on that glibc:
# old-glibc.sh CONDA_PREFIX TARGET_DIRECTORY
set -euo pipefail

tools=$1 folder=$2
target=x86_64-unknown-linux-gnu
sysroot=$tools/x86_64-conda-linux-gnu/sysroot

# The manual's command has all that a build for an old system needs. These flags make a missing symbol
# an error in a shared library too, and have the command load the old glibc on this system.
links=(-L"$tools/lib" "-Wl,-z,defs" "-Wl,--dynamic-linker,$sysroot/lib64/ld-linux-x86-64.so.2")
links+=("-Wl,--disable-new-dtags,-rpath,$sysroot/lib64:$tools/lib")

# The manual's release build becomes an unoptimised one. It names the target, which keeps the flags off
# build scripts.
cargo() {
    RUSTFLAGS="$RUSTFLAGS ${links[*]/#/-Clink-arg=}" CARGO_PROFILE_DEV_OPT_LEVEL=0 \
        command "${CARGO:-cargo}" "${@/#--release/--locked}" --target-dir "$folder"
}
"$(dirname "$0")/../docs/splice.py" "$folder/docs" >/dev/null
# shellcheck source=/dev/null
SYSROOT=$sysroot . "$folder/docs/pages.old-glibc.sh"

built=$folder/$target/debug
for file in "$built/taglane" "$built"/libtaglane*.so; do
    newest=$(objdump -p "$file" | grep -o 'GLIBC_[0-9.]*' | cat - <(echo GLIBC_2.17) | sort -V | tail -n 1)
    if [ "$newest" != GLIBC_2.17 ]; then
        echo "$file needs $newest" >&2
        exit 1
    fi
done
timeout 120 "$built/taglane" check -n 3 shm
