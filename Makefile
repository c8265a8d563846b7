# `make test` runs the lints and suites. Other targets live in *.mk files beside their code; such a
# file adds to `make test` by naming a target of its own as a prerequisite of `lint` or `suites`.

CARGO ?= cargo
CARGO_TARGET_DIR ?= target
PREFIX ?= /usr/local

# Runs a test on loopback and without the caller's settings, which other targets keep.
LOOPBACK := scripts/test-env.sh

# Works without git, so that a source archive can be checked too.
sources = $(shell find . \( -name target -o -path ./vendor -o -name '.?*' \) -prune -o -type f -name '$(1)' -print | sort)

.PHONY: build test quick packages lint lint-rust lint-imports lint-shell suites test-rust models

build:
	$(CARGO) build --locked --release -p taglane-cli

# The lints and the release builds each leave a core idle for long, so they run together.
test: packages
	$(MAKE) -j2 lint openmpi-archive models
	$(LOOPBACK) $(MAKE) suites

packages:
	scripts/install-packages.sh

# For use between commits. CONTRIBUTING.md describes it.
quick: lint-imports
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace -- -D warnings
	$(CARGO) test --locked -p taglane -p taglane-tag -p taglane-request --lib
	$(CARGO) test --locked -p taglane-tests --test suite ::shm

lint: lint-rust lint-imports lint-shell

# Each check selects few packages, since features are shared within one cargo command.
lint-rust:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets --all-features -- -D warnings
	$(CARGO) check --locked -p taglane --no-default-features
	$(CARGO) check --locked -p taglane --all-features
	$(CARGO) check --locked -p taglane-transports --features conformance
	$(CARGO) check --locked -p taglane-transports -p taglane-tag --features sim,model
	RUSTDOCFLAGS='-D warnings' $(CARGO) doc --locked --workspace --no-deps --all-features

lint-imports:
	scripts/test-check-imports.py
	scripts/check-imports.py

lint-shell:
	shellcheck .ci/run $(call sources,*.sh)

suites: test-rust

# Without the `mpi` feature, which would link every test with MPI. It has a target of its own.
# Many tests wait for a timeout, so two run for each core.
test-rust:
	RUST_TEST_THREADS=$$((2 * $$(nproc))) $(CARGO) test --locked --workspace --no-fail-fast

models:
	$(CARGO) build --locked --release --manifest-path transports/models/utofu/Cargo.toml
	$(CARGO) build --locked --release --manifest-path transports/models/ugni/Cargo.toml
	install -D -t target/models $(addprefix $(CARGO_TARGET_DIR)/release/,libtofucom.so libugni.so)

include $(call sources,*.mk)
