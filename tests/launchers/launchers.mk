# The same programs under every launcher. Those from conda-forge belong to `make test-machines`, and
# Slurm, which needs root, to neither.

MPICH := $(CARGO_TARGET_DIR)/mpich
LAUNCHERS := tests/launchers/test.sh $(CARGO_TARGET_DIR)/debug

.PHONY: launcher-programs test-launchers test-other-launchers test-slurm

suites: test-launchers

test-machines: test-other-launchers

# The whole workspace is named so that the build shares its features with `test-rust`.
launcher-programs:
	$(CARGO) build --locked --workspace --lib --bins --examples

$(MPICH)/bin/mpiexec.hydra:
	@command -v micromamba >/dev/null || { echo "Installing MPICH needs micromamba." >&2; exit 1; }
	rm -rf $(MPICH)
	micromamba create -y -q -p $(abspath $(MPICH)) -c conda-forge mpich=5.0.2 || { rm -rf $(MPICH); exit 1; }

# ONLY=PREFIX chooses some of the cases.
test-launchers: launcher-programs
	$(LAUNCHERS) '$(ONLY)' taglane openmpi

test-other-launchers: launcher-programs $(OPENMPI5)/bin/mpirun $(MPICH)/bin/mpiexec.hydra
	$(LAUNCHERS) '$(ONLY)' openmpi=$(abspath $(OPENMPI5)) hydra=$(abspath $(MPICH))

test-slurm: launcher-programs $(MPICH)/bin/mpiexec.hydra
	scripts/install-packages.sh tests/launchers/slurm-packages.txt
	$(LAUNCHERS) '$(ONLY)' slurm_pmix slurm_pmi2=$(abspath $(MPICH))
