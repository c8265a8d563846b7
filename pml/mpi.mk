.PHONY: test-mpi

# The feature makes another build of the library, and these tests move little.
MPI_BUILD = --locked -p taglane --features mpi \
	$(foreach package,taglane taglane-transports,--config profile.dev.package.$(package).opt-level=0)

test-mpi:
	$(CARGO) build $(MPI_BUILD) --example with_mpi
	$(LOOPBACK) $(CARGO) test $(MPI_BUILD) --test mpi
