MPICC ?= mpicc
# The source archive of that Open MPI, if it lacks its internal headers.
OPENMPI_SOURCE =

OPENMPI_ARCHIVE := $(CARGO_TARGET_DIR)/release/libtaglane_openmpi.a
OPENMPI_CHECK = embed/openmpi/check-version.sh $(MPICC) $(OPENMPI_SOURCE)

.PHONY: openmpi openmpi-version openmpi-archive install-openmpi

openmpi: openmpi-version openmpi-archive
	@embed/openmpi/build.sh $(MPICC) $(OPENMPI_ARCHIVE) target/openmpi $(OPENMPI_SOURCE)

openmpi-version:
	@$(OPENMPI_CHECK) >/dev/null

# The Rust half is the same for every Open MPI.
openmpi-archive:
	$(CARGO) build --locked --release -p taglane-openmpi

# The components for each release of 5.0 have a folder of their own, beside those for 4.1.
install-openmpi: openmpi
	folder='$(DESTDIR)$(PREFIX)'/lib/taglane/$$($(OPENMPI_CHECK) | sed -n 's/^5/openmpi-&/p') && \
		install -D -t "$$folder" target/openmpi/mca_pml_taglane.so && \
		find target/openmpi -maxdepth 1 -type l -exec cp -Pf {} "$$folder" ';'

OPENMPI_CASES := target/openmpi-tests/cases
OPENMPI_TEST_FLAGS := -std=gnu11 -O2 -g -Wall -Wextra -Werror -pthread

.PHONY: test-openmpi

suites: test-openmpi

$(OPENMPI_CASES): $(wildcard embed/openmpi/tests/*.[ch])
	@mkdir -p $(@D)
	$(MPICC) $(OPENMPI_TEST_FLAGS) -o $@ $(filter %.c,$^) -ldl

# ONLY="PREFIX..." chooses some of the tests. The command's build is that of `test-rust`.
test-openmpi: openmpi models $(OPENMPI_CASES)
	$(CARGO) build --locked --workspace --bins --examples
	python3 embed/openmpi/tests/run.py $(CARGO_TARGET_DIR)/debug/taglane $(ONLY)
