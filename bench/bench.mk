# `make compare` runs the side-by-side benchmarks. PEERS=DIR adds the newer peers that
# `bench/compare.py --help` describes, and LAUNCHES=N sets how often each contender runs.

LAUNCHES ?= 5
COMPARE = bench/compare.py --plugin target/openmpi --launches $(LAUNCHES)
NATIVE = --native $(CARGO_TARGET_DIR)/release/taglane
NEWER = $(if $(PEERS),--peers $(PEERS))

.PHONY: compare

compare: build openmpi
	$(COMPARE) $(NEWER) $(NATIVE)
	$(COMPARE) $(NEWER) --program sizes --chart target/latency.svg
	$(COMPARE) $(NATIVE) --program ring
	$(COMPARE) --tcp pingpong stream
