# Other machines than the one that builds: aarch64 under qemu, glibc 2.17, and a recent UCX on two
# rails. They are not part of `make test`, since each needs tools or a build of its own.

MACHINE_TOOLS := $(abspath $(CARGO_TARGET_DIR))/machines/tools

.PHONY: test-machines test-aarch64 test-old-glibc test-new-ucx

test-machines: test-old-glibc test-aarch64 test-new-ucx

$(MACHINE_TOOLS)/installed: tests/machines/conda-packages.txt
	@command -v micromamba >/dev/null || { echo "These tests need micromamba." >&2; exit 1; }
	rm -rf $(@D)
	micromamba create -y -q -p $(@D) -c conda-forge --no-deps $$(sed 's/#.*//' $<)
	touch $@

test-aarch64: $(MACHINE_TOOLS)/installed
	scripts/install-packages.sh tests/machines/debian-packages.txt
	$(LOOPBACK) tests/machines/aarch64.sh $(MACHINE_TOOLS) $(CARGO_TARGET_DIR)/machines/aarch64

test-old-glibc: $(MACHINE_TOOLS)/installed
	CARGO=$(CARGO) $(LOOPBACK) tests/machines/old-glibc.sh $(MACHINE_TOOLS) $(CARGO_TARGET_DIR)/machines/old-glibc

# It selects the packages that `make test` does, and so reuses that build.
test-new-ucx: $(MACHINE_TOOLS)/installed
	TAGLANE_UCX_LIB=$(MACHINE_TOOLS)/lib/libucp.so.0 $(LOOPBACK) $(CARGO) test --locked --workspace --test ucx rdma::
