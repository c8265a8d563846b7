.PHONY: test-packaging

# Not part of `make test`: it builds the library four times over, from copies. ONLY chooses among
# `archive`, `git` and `crates`.
test-packaging:
	CARGO='$(CARGO)' $(LOOPBACK) tests/packaging/test.sh $(CARGO_TARGET_DIR)/packaging $(ONLY)
