.PHONY: test-loom

# The flag would rebuild everything else, so it has a target folder of its own.
test-loom:
	RUSTFLAGS='--cfg loom' $(CARGO) test --locked -p taglane-loom --target-dir $(CARGO_TARGET_DIR)/loom
