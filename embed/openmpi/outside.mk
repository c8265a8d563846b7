# Other projects' suites over the components. They take several minutes, and so are not in
# `make test`. ONLY="PREFIX..." chooses some of their tests.

.PHONY: test-outside

test-outside: build openmpi
	$(LOOPBACK) scripts/outside-suites.py $(CARGO_TARGET_DIR)/release/taglane $(ONLY)
