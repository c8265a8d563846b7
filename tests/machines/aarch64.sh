#!/bin/bash
# Builds for aarch64, and runs the core suites and the uTofu model on qemu's A64FX:
# aarch64.sh CONDA_PREFIX TARGET_DIRECTORY
#
# qemu keeps its host's memory order, so this says nothing of weak ordering. The loom models do.
set -euo pipefail

target=aarch64-unknown-linux-gnu
export PATH=$1/bin:$PATH RUSTC=$1/bin/rustc CARGO_TARGET_DIR=$2
export CARGO_INCREMENTAL=0
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=qemu-aarch64
# Tests that run themselves again put this in front, since the kernel cannot start their program.
export TAGLANE_TEST_EMULATOR=qemu-aarch64
export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu QEMU_CPU=a64fx

# Emulation is slow, and only a failing test waits for its deadline.
export TAGLANE_TEST_PATIENCE=5

options=(--locked --target "$target")

# One selection of packages serves every run, so that one build does.
run() {
    cargo test "${options[@]}" --no-fail-fast -p taglane-transports -p taglane-model-core -p taglane-tests "$@"
}

# qemu has no cross-memory attach or seccomp, and ignores advice to free shared pages. These modules
# need none of them.
modules=(abandoning cancelling closing communicators failures matching persistent sending waiting)
others=(--skip ::ucx --skip ::ofi --skip ::sim --skip ::ugni --skip ::shm_no_cma --skip ::loopback)
# Left out by name: tests that watch the clock, those that take minutes here, and one that needs UCX.
for name in a_sleeper_is_woken a_death_fails_what refusing_a_flood does_not_walk walks_no_queue \
    a_panic_in_a_scope a_rank_killed_at contexts_run_out every_counter_has_wrapped close_counts_the_sends; do
    others+=(--skip "$name")
done

run --test conformance --test transports --test suite --test memory --no-run
cargo test "${options[@]}" -p taglane-sys --lib
run --test conformance -- without_cma
run --test transports -- utofu --skip utofu_conforms
run --test suite -- "${modules[@]/%/::}" on_the_utofu_model "${others[@]}"
run --test memory -- ::shm ::utofu_model "${others[@]}"

# Pages of 64 KiB, as on Fugaku. qemu then cuts a mapping off at the end of its file, which the
# lanes and windows of shared memory cannot bear.
export QEMU_PAGESIZE=65536
run --test suite -- sending::every_size "${others[@]}"
