.PHONY: test-mpi

test-mpi:
	$(CARGO) build --locked -p taglane --features mpi --example with_mpi
	$(LOOPBACK) $(CARGO) test --locked -p taglane --features mpi --test mpi
