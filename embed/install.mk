# `make install` and `make dist`. Nothing that is installed holds the prefix, so it can be moved.

# Cargo's profile for the command and the libraries that `make install` installs.
PROFILE ?= release

C_BUILT = $(CARGO_TARGET_DIR)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
C_VERSION = $(shell sed -n 's/^.define TAGLANE_VERSION "\(.*\)"/\1/p' embed/c/include/taglane.h)
C_ROOT = $(DESTDIR)$(PREFIX)

# The shell leaves a `~` after `PREFIX=` alone in some cases, and DESTDIR needs an absolute path.
override PREFIX := $(patsubst ~/%,$(HOME)/%,$(PREFIX))
override PREFIX := $(if $(filter /%,$(firstword $(PREFIX))),,$(CURDIR)/)$(PREFIX)

# Usage: $(call install-versioned,TEMPLATE,FILE-UNDER-THE-PREFIX)
install-versioned = sed 's/@VERSION@/$(C_VERSION)/' $(1) | install -D -m 644 /dev/stdin '$(C_ROOT)/$(2)'

.PHONY: install install-command install-cmake dist

install: install-c install-fortran install-cmake
	@if embed/openmpi/check-version.sh $(MPICC) $(OPENMPI_SOURCE) >/dev/null; then $(MAKE) install-openmpi; \
	else echo "taglane: installed without the Open MPI component"; fi

# A command that was built for another processor cannot write its own pages here.
install-command: c-library
	install -D -m 755 $(C_BUILT)/taglane '$(C_ROOT)/bin/taglane'
	@if $(C_BUILT)/taglane --version >/dev/null 2>&1; then set -e; umask 022; \
		$(C_BUILT)/taglane manual --dir '$(C_ROOT)/share/man/man1'; \
		for file in bash-completion/completions/taglane zsh/site-functions/_taglane \
				fish/vendor_completions.d/taglane.fish; do \
			mkdir -p '$(C_ROOT)'/share/$${file%/*}; \
			$(C_BUILT)/taglane completions $${file%%[-/]*} >'$(C_ROOT)'/share/$$file; \
		done; \
	else echo "taglane: installed without manual pages and completions: the command does not run here"; fi

install-cmake:
	install -D -m 644 -t '$(C_ROOT)/lib/cmake/taglane' embed/cmake/*.cmake
	$(call install-versioned,embed/cmake/taglaneConfigVersion.cmake.in,lib/cmake/taglane/taglaneConfigVersion.cmake)

dist:
	CARGO='$(CARGO)' scripts/dist.sh $(CARGO_TARGET_DIR)/taglane-$(C_VERSION).tar.gz
