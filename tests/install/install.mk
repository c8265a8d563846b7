.PHONY: test-install

suites: test-install

# As with `test-c`, PROFILE=release on the command line tests the optimised build.
test-install: PROFILE = dev
test-install:
	$(LOOPBACK) tests/install/test.sh $(MAKE) PROFILE=$(PROFILE)
