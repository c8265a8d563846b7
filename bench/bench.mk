# `make compare` runs the side-by-side benchmarks. PEERS=DIR adds the newer peers that
# `bench/compare.py --help` describes, and LAUNCHES=N sets how often each contender runs at least.
# `make instructions` counts the instructions of a message, which no noise of the machine changes.
#
# With BASE=COMMIT, both build that commit too and measure it beside the working tree.
# BASE_DIR=DIR names a folder that already holds such a build.

LAUNCHES ?= 4

# These names are common in shells, so they count only on the command line.
BASE =
BASE_COMMIT := $(if $(BASE),$(or $(shell git rev-parse --verify --quiet --short=12 '$(BASE)^{commit}'),\
	$(error BASE=$(BASE) is not a commit)))
BASE_DIR = $(BASE_COMMIT:%=target/base/%)

BESIDE = --plugin target/openmpi $(BASE_DIR:%=--base %)
COMPARE = bench/compare.py $(BESIDE) --launches $(LAUNCHES)
NATIVE = --native $(CARGO_TARGET_DIR)/release/taglane
NEWER = $(PEERS:%=--peers %)

.PHONY: compare compare-async instructions

compare: build openmpi $(addprefix $(BASE_DIR)/,$(if $(BASE_DIR),taglane openmpi))
	$(COMPARE) $(NEWER) $(NATIVE)
	$(COMPARE) $(NEWER) --program workloads
	$(COMPARE) $(NEWER) --threads pingpong-8 pingpong-4k stream-8 persistent-64
	$(COMPARE) $(NEWER) --program threads
	$(COMPARE) $(NEWER) --idle 62 pingpong stream persistent
	$(COMPARE) $(NEWER) --program workloads --ranks 8 coll exchange
	$(COMPARE) $(NEWER) --program sizes --chart target/latency.svg
	$(COMPARE) $(NATIVE) --program ring
	$(COMPARE) --tcp pingpong stream
	$(COMPARE) --tcp --program workloads exchange ssend poll coll-allreduce coll-iall type-rows busy
	scripts/install-packages.sh bench/debian-packages.txt
	bench/applications.py --plugin target/openmpi
	bench/node.py --plugin target/openmpi
	$(MPICC) -O2 -Wall -Wextra -Werror -o target/bystander bench/bystander.c
	$(LOOPBACK) $(CARGO_TARGET_DIR)/release/taglane mpirun --oversubscribe --bind-to none \
		--allow-run-as-root --mca mpi_yield_when_idle 0 -n 3 target/bystander
	$(MAKE) compare-async

# The futures beside tokio's Unix sockets. Only this build of the command has tokio.
compare-async:
	$(CARGO) run --locked --release -p taglane-cli --features tokio -- bench async shared unix

instructions: openmpi $(addprefix $(BASE_DIR)/,$(if $(BASE_DIR),instructions openmpi))
	$(CARGO) build --locked --release -p taglane-bench
	bench/instructions.py $(BESIDE) --native $(CARGO_TARGET_DIR)/release/instructions

ifdef BASE
# Each commit has a target folder of its own, because cargo would judge a shared one by file times.
BASE_TREE = $(BASE_DIR)/tree
BASE_MAKE = $(MAKE) -C $(BASE_TREE) BASE= CARGO_TARGET_DIR=target

$(BASE_TREE):
	mkdir -p $@.part
	git archive $(BASE_COMMIT) | tar -x -C $@.part
	mv $@.part $@

$(BASE_DIR)/taglane: | $(BASE_TREE)
	$(BASE_MAKE) build
	cp $(BASE_TREE)/target/release/taglane $@

$(BASE_DIR)/openmpi: | $(BASE_TREE)
	$(BASE_MAKE) openmpi
	cp -r $(BASE_TREE)/target/openmpi $@

# Both builds run today's program. In the library's own package it needs no manifest.
$(BASE_DIR)/instructions: bench/src/main.rs | $(BASE_TREE)
	install -D -m 644 $< $(BASE_TREE)/pml/src/bin/instructions.rs
	cd $(BASE_TREE) && $(CARGO) build --locked --release --target-dir target -p taglane --bin instructions
	cp $(BASE_TREE)/target/release/instructions $@
endif
