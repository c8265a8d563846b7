.PHONY: test-packaging

# Not part of `make test`: it builds the workspace four times over, from copies.
test-packaging:
	CARGO='$(CARGO)' $(LOOPBACK) tests/packaging/test.sh $(CARGO_TARGET_DIR)/packaging
