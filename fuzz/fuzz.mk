# `make fuzz SECONDS=600` runs each fuzzer for that long. FUZZERS picks some, SANITIZER=address
# adds a sanitizer, and `make -j2 -O fuzz` runs two at a time. See README.md here.

SECONDS ?= 60
FUZZERS ?= $(basename $(notdir $(wildcard fuzz/fuzz_targets/*.rs)))

# The flags that cargo-fuzz would give. Naming the target keeps them off build scripts.
FUZZ_HOST = $(shell rustc --print host-tuple)
FUZZ_DIR = $(CARGO_TARGET_DIR)/fuzz$(SANITIZER:%=-%)
FUZZ_FLAGS = --cfg fuzzing -Cpasses=sancov-module $(SANITIZER:%=-Zsanitizer=%) \
	$(addprefix -Cllvm-args=-sanitizer-coverage-,level=4 inline-8bit-counters pc-table trace-compares)
FUZZ_CARGO = $(if $(SANITIZER),RUSTC_BOOTSTRAP=1) RUSTFLAGS='$(FUZZ_FLAGS)' $(CARGO)
FUZZ_BUILD = --manifest-path fuzz/Cargo.toml --release --target $(FUZZ_HOST) --target-dir $(FUZZ_DIR)

.PHONY: fuzz build-fuzz test-fuzz lint-fuzz

# The check runs each fuzzer for seconds, which does not repay a long build.
lint-fuzz test-fuzz: export CARGO_PROFILE_RELEASE_OPT_LEVEL = 1
lint-fuzz test-fuzz: export CARGO_PROFILE_RELEASE_DEBUG = false

lint-fuzz:
	$(CARGO) fmt --manifest-path fuzz/Cargo.toml --check
	$(FUZZ_CARGO) clippy $(FUZZ_BUILD) -- -D warnings

build-fuzz:
	$(FUZZ_CARGO) build $(FUZZ_BUILD)

test-fuzz:
	$(MAKE) fuzz SECONDS=3 FUZZ_OPTIONS=-seed=1

fuzz: $(FUZZERS:%=fuzz-%)

fuzz-%: build-fuzz
	@mkdir -p fuzz/corpus/$* fuzz/artifacts/$*
	@$(FUZZ_DIR)/$(FUZZ_HOST)/release/$* -max_total_time=$(SECONDS) -timeout=60 -len_control=0 \
		-artifact_prefix=fuzz/artifacts/$*/ \
		$(FUZZ_OPTIONS) fuzz/corpus/$* 2>$(FUZZ_DIR)/$*.log \
		|| { echo 'fuzz $*: FAILED'; tail -n 100 $(FUZZ_DIR)/$*.log; false; }
	@echo "fuzz $*: $$(grep DONE $(FUZZ_DIR)/$*.log)"
