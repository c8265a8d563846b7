MPICC ?= mpicc

OPENMPI_COMPONENT := target/openmpi/mca_pml_taglane.so
# Open MPI finds the object's other components through links that are named for them.
OPENMPI_LINKS := $(foreach framework,coll mpool,target/openmpi/mca_$(framework)_taglane.so)
OPENMPI_ARCHIVE := $(CARGO_TARGET_DIR)/release/libtaglane_openmpi.a
OPENMPI_ADAPTER := $(wildcard embed/openmpi/adapter/*)

# Open MPI's internal headers are not written for -Wextra, so they count as the system's.
OPENMPI_CFLAGS = -std=gnu11 -O2 -g -fPIC -fno-plt -fvisibility=hidden -Wall -Wextra -Werror \
	$(foreach directory,$(shell $(MPICC) --showme:incdirs),-isystem $(directory) -isystem $(directory)/openmpi)

# They include one that is not installed.
OPENMPI_CFLAGS += -idirafter embed/openmpi/missing

# Its inline free lists use a 16-byte compare-and-swap.
OPENMPI_CFLAGS += $(if $(filter x86_64%,$(shell $(MPICC) -dumpmachine)),-mcx16)

# Open MPI unloads its components, but the Rust runtime may have registered thread destructors.
OPENMPI_LDFLAGS := -shared -Wl,--version-script=embed/openmpi/adapter/exports.map \
	-Wl,--gc-sections -Wl,-z,nodelete -Wl,--no-undefined -lopen-rte -lopen-pal -lpthread -ldl -lm

.PHONY: openmpi openmpi-version install-openmpi

openmpi: $(OPENMPI_COMPONENT) $(OPENMPI_LINKS)

openmpi-version:
	@embed/openmpi/check-version.sh $(MPICC)

# Cargo always runs, and decides whether the archive changes.
$(OPENMPI_ARCHIVE): openmpi-version
	$(CARGO) build --locked --release -p taglane-openmpi

$(OPENMPI_COMPONENT): $(OPENMPI_ARCHIVE) $(OPENMPI_ADAPTER) embed/openmpi/openmpi.mk
	@mkdir -p $(@D)
	$(MPICC) $(OPENMPI_CFLAGS) -o $@ $(filter %.c,$^) $(OPENMPI_ARCHIVE) $(OPENMPI_LDFLAGS)

$(OPENMPI_LINKS): | $(OPENMPI_COMPONENT)
	ln -sf $(notdir $(OPENMPI_COMPONENT)) $@

install-openmpi: openmpi
	install -D -t '$(DESTDIR)$(PREFIX)/lib/taglane' $(OPENMPI_COMPONENT)
	cp -Pf $(OPENMPI_LINKS) '$(DESTDIR)$(PREFIX)/lib/taglane'

OPENMPI_CASES := target/openmpi-tests/cases

.PHONY: test-openmpi

suites: test-openmpi

$(OPENMPI_CASES): $(wildcard embed/openmpi/tests/*.[ch])
	@mkdir -p $(@D)
	$(MPICC) -std=gnu11 -O2 -g -Wall -Wextra -Werror -pthread -o $@ $(filter %.c,$^) -ldl

# ONLY="PREFIX..." chooses some of the tests. The command's build is that of `test-rust`.
test-openmpi: openmpi models $(OPENMPI_CASES)
	$(CARGO) build --locked --workspace --bins --examples
	python3 embed/openmpi/tests/run.py $(CARGO_TARGET_DIR)/debug/taglane $(ONLY)
