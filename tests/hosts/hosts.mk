.PHONY: test-hosts

suites: test-hosts

# The whole workspace is named so that the build shares its features with `test-rust`.
test-hosts:
	$(CARGO) build --locked --workspace --bins --examples
	tests/hosts/test.sh $(CARGO_TARGET_DIR)/debug
