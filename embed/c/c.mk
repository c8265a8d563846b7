# Cargo's profile for the command and the libraries that `make install` installs.
PROFILE ?= release

C_BUILT = $(CARGO_TARGET_DIR)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
C_VERSION = $(shell sed -n 's/^.define TAGLANE_VERSION "\(.*\)"/\1/p' embed/c/include/taglane.h)
C_ROOT = $(DESTDIR)$(PREFIX)

# pkg-config needs an absolute path. The shell leaves a `~` after `PREFIX=` alone in some cases.
override PREFIX := $(patsubst ~/%,$(HOME)/%,$(PREFIX))
override PREFIX := $(if $(filter /%,$(firstword $(PREFIX))),,$(CURDIR)/)$(PREFIX)

.PHONY: c-library c-header install install-c

c-library:
	$(CARGO) build --locked --profile $(PROFILE) -p taglane-cli -p taglane-c

# Rewrites include/taglane.h from the source.
c-header:
	TAGLANE_TEST_BLESS=1 $(CARGO) test --locked -p taglane-c --test header

install: install-c
	@if embed/openmpi/check-version.sh $(MPICC); then $(MAKE) install-openmpi; \
	else echo "taglane: installed without the Open MPI component"; fi

# The number after `.so` is also in build.rs.
install-c: c-library
	install -D -m 755 $(C_BUILT)/taglane '$(C_ROOT)/bin/taglane'
	install -D -m 644 embed/c/include/taglane.h '$(C_ROOT)/include/taglane.h'
	install -D -m 644 $(C_BUILT)/libtaglane_c.a '$(C_ROOT)/lib/libtaglane.a'
	install -D -m 755 $(C_BUILT)/libtaglane_c.so '$(C_ROOT)/lib/libtaglane.so.0'
	ln -sf libtaglane.so.0 '$(C_ROOT)/lib/libtaglane.so'
	{ printf 'prefix=%s\n' '$(PREFIX)' | sed 's/ /\\ /g'; \
		sed 's/@VERSION@/$(C_VERSION)/' embed/c/taglane.pc.in; } >$(C_BUILT)/taglane.pc
	install -D -m 644 $(C_BUILT)/taglane.pc '$(C_ROOT)/lib/pkgconfig/taglane.pc'

.PHONY: test-c

suites: test-c

# The unoptimised build is there already. PROFILE=release on the command line tests the other.
test-c: PROFILE = dev
test-c:
	$(LOOPBACK) embed/c/tests/run.sh $(MAKE) PROFILE=$(PROFILE)
