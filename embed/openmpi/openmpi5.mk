# A second Open MPI, 5.0 from conda-forge, for the tests of the component and of the launchers.

OPENMPI5_VERSION := 5.0.7
OPENMPI5 := target/openmpi5/mpi

$(OPENMPI5)/bin/mpirun:
	@command -v micromamba >/dev/null || { echo "Installing Open MPI 5 needs micromamba." >&2; exit 1; }
	rm -rf $(OPENMPI5)
	micromamba create -y -q -p $(abspath $(OPENMPI5)) -c conda-forge openmpi=$(OPENMPI5_VERSION) || \
		{ rm -rf $(OPENMPI5); exit 1; }
