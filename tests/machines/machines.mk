# Other machines than the one that builds: aarch64 under qemu, and glibc 2.17. They are not part of
# `make test`, since each needs a build of its own.

.PHONY: test-machines test-aarch64 test-old-glibc

test-machines: test-old-glibc test-aarch64

test-aarch64:
	scripts/install-packages.sh tests/machines/debian-packages.txt
	CARGO=$(CARGO) $(LOOPBACK) tests/machines/aarch64.sh $(CARGO_TARGET_DIR)

test-old-glibc:
	CARGO=$(CARGO) $(LOOPBACK) tests/machines/old-glibc.sh $(CARGO_TARGET_DIR)
