.PHONY: test-mpi

# The feature makes another build of the library, and these tests move little.
MPI_BUILD = --locked -p taglane --features mpi \
	$(foreach package,taglane taglane-transports,--config profile.dev.package.$(package).opt-level=0)
MPI_PAGES = $(CARGO_TARGET_DIR)/docs-mpi

test-mpi:
	$(CARGO) build $(MPI_BUILD) --example with_mpi
	$(LOOPBACK) $(CARGO) test $(MPI_BUILD) --test mpi
	tests/docs/splice.py $(MPI_PAGES) >/dev/null
	mkdir -p $(MPI_PAGES)/target && ln -sfn ../../debug $(MPI_PAGES)/target/debug
	$(LOOPBACK) env -C $(MPI_PAGES) timeout -k 5 120 bash -euo pipefail pages.mpi.sh
