# A second Open MPI, 5.0 from conda-forge, for the tests of the component and of the launchers.

OPENMPI5_VERSION := 5.0.7
OPENMPI5 := target/openmpi5/mpi

$(OPENMPI5)/bin/mpirun:
	@command -v micromamba >/dev/null || { echo "Installing Open MPI 5 needs micromamba." >&2; exit 1; }
	rm -rf $(OPENMPI5)
	micromamba create -y -q -p $(abspath $(OPENMPI5)) -c conda-forge openmpi=$(OPENMPI5_VERSION) || \
		{ rm -rf $(OPENMPI5); exit 1; }

# Its mpicc names conda-forge's compiler, which is not installed.
OPENMPI5_MPICC := $(OPENMPI5)/bin/mpicc
OPENMPI5_CC = OMPI_CC='$(CC)'

# It has no internal headers either. Debian 13 has the source of the same release.
OPENMPI5_SOURCE = target/downloads/openmpi-$(OPENMPI5_VERSION).tar.xz

target/downloads/openmpi-$(OPENMPI5_VERSION).tar.xz:
	embed/openmpi/fetch-source.sh $(OPENMPI5_VERSION) trixie $@

.PHONY: openmpi5 test-openmpi5 test-openmpi5-all

openmpi5: $(OPENMPI5)/bin/mpirun $(OPENMPI5_SOURCE) openmpi-archive
	@$(OPENMPI5_CC) embed/openmpi/build.sh $(OPENMPI5_MPICC) $(OPENMPI_ARCHIVE) target/openmpi5 \
		$(OPENMPI5_SOURCE)

test-machines: test-openmpi5

target/openmpi5-tests/cases: $(wildcard embed/openmpi/tests/*.[ch]) | $(OPENMPI5)/bin/mpirun
	@mkdir -p $(@D)
	$(OPENMPI5_CC) $(OPENMPI5_MPICC) $(OPENMPI_TEST_FLAGS) -O1 -o $@ $(filter %.c,$^) -ldl

target/openmpi5-tests/mca_accelerator_standin.so: embed/openmpi/tests/accelerator/stand_in.c | openmpi5
	@mkdir -p $(@D)
	$(OPENMPI5_CC) $(OPENMPI5_MPICC) $(OPENMPI_TEST_FLAGS) $$(cat target/openmpi5/headers/flags) \
		-fPIC -shared -o $@ $<

# ONLY is as for `test-openmpi`. The components for 4.1 are there to be refused.
test-openmpi5: openmpi openmpi5 $(OPENMPI_CASES) \
		$(addprefix target/openmpi5-tests/,cases mca_accelerator_standin.so)
	$(CARGO) build --locked --workspace --bins --examples
	TAGLANE_TEST_OPENMPI5=$(abspath $(OPENMPI5)) \
		python3 embed/openmpi/tests/run.py $(CARGO_TARGET_DIR)/debug/taglane $(ONLY)

# Every test, which takes some minutes. The empty prefix chooses them all.
test-openmpi5-all: models
	$(MAKE) test-openmpi5 ONLY="''"
