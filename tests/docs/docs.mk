.PHONY: lint-docs test-docs

lint: lint-docs
suites: test-docs

# Every link and every target of make leads somewhere, and every block of code has a test or a reason
# to have none.
lint-docs:
	python3 -B tests/docs/links.py
	tests/docs/splice.py $(CARGO_TARGET_DIR)/docs >/dev/null

# The whole workspace is named so that the build shares its features with `test-rust`.
test-docs: PROFILE = dev
test-docs: models
	@mkdir -p $(CARGO_TARGET_DIR)/docs
	$(CARGO) build --locked --workspace --bins --examples --message-format=json-render-diagnostics \
		>$(CARGO_TARGET_DIR)/docs/cargo.json
	$(LOOPBACK) tests/docs/test.sh $(CARGO_TARGET_DIR) $(MAKE) PROFILE=$(PROFILE)
