.PHONY: c-library c-header install-c

# The tests' profile names the whole workspace, so that it shares its features with `test-rust`.
C_PACKAGES = $(if $(filter dev,$(PROFILE)),--workspace --lib --bins --examples,-p taglane-cli -p taglane-c)

c-library:
	$(CARGO) build --locked --profile $(PROFILE) $(C_PACKAGES)

# Rewrites include/taglane.h from the source. The Fortran module follows it when it is next built.
c-header:
	TAGLANE_TEST_BLESS=1 $(CARGO) test --locked -p taglane-c --test header

# The number after `.so` is also in build.rs and in the CMake package.
install-c: c-library install-command
	install -D -m 644 embed/c/include/taglane.h '$(C_ROOT)/include/taglane.h'
	install -D -m 644 $(C_BUILT)/libtaglane_c.a '$(C_ROOT)/lib/libtaglane.a'
	install -D -m 755 $(C_BUILT)/libtaglane_c.so '$(C_ROOT)/lib/libtaglane.so.0'
	ln -sf libtaglane.so.0 '$(C_ROOT)/lib/libtaglane.so'
	$(call install-versioned,embed/c/taglane.pc.in,lib/pkgconfig/taglane.pc)

.PHONY: test-c

suites: test-c

# The unoptimised build is there already. PROFILE=release on the command line tests the other.
test-c: PROFILE = dev
test-c:
	$(LOOPBACK) embed/c/tests/run.sh $(MAKE) PROFILE=$(PROFILE)
