#!/usr/bin/env python3
"""Count with Callgrind the instructions that sender and receiver together spend on one message.

The two ranks take turns, so nothing waits and the count does not depend on the machine's load.
A figure is the difference between a long and a short loop, over the difference in messages. Each
loop runs several times and its lowest count is kept, which leaves out first use and timers.
"""

import argparse
import os
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import jobs

CALLGRIND = [
    *("valgrind", "--quiet", "--tool=callgrind", "--fair-sched=yes", "--separate-threads=yes"),
    *("--toggle-collect=*counted", "--toggle-collect=*pass_turn", "--dump-after=*counted"),
]


def loop_totals(folder: Path) -> list[list[int]]:
    """For each rank, the instructions of each loop in the order of running."""
    ranks: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for dump in folder.iterdir():
        text = dump.read_text()
        if "Trigger: --dump-after" in text:
            fields = re.findall(r"^(pid|thread|part|totals): *(\d+)", text, re.MULTILINE)
            head = {key: int(value) for key, value in fields}
            ranks[head["pid"], head["thread"]].append((head["part"], head["totals"]))
    if len(ranks) != 2:
        sys.exit(f"Callgrind found the function `counted` in {len(ranks)} ranks, not in 2")
    return [[total for _, total in sorted(parts)] for parts in ranks.values()]


def count(launcher: jobs.Command, program: jobs.Command) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as dumps:
        command = [*launcher, *CALLGRIND, f"--callgrind-out-file={dumps}/%p", *program]
        loops = re.findall(
            r"^loop (\S+) (\d+)$", jobs.output_of("Callgrind", command), re.MULTILINE
        )
        ranks = loop_totals(Path(dumps))
    counts: dict[str, float] = defaultdict(float)
    for totals in ranks:
        lowest: dict[str, dict[int, int]] = defaultdict(dict)
        for (case, length), total in zip(loops, totals, strict=True):
            lowest[case][int(length)] = min(total, lowest[case].get(int(length), total))
        for case, by_length in lowest.items():
            (short, few), (long, many) = sorted(by_length.items())
            counts[case] += (many - few) / (long - short)
    return counts


def count_build(native: Path | None, plugin: Path | None) -> dict[str, float]:
    counts: dict[str, float] = {}
    if native:
        counts |= {f"Rust {case}": n for case, n in count([], [str(native.resolve())]).items()}
    if plugin:
        with tempfile.TemporaryDirectory() as scratch:
            fifos = [f"{scratch}/turn-{rank}" for rank in range(2)]
            for fifo in fifos:
                os.mkfifo(fifo)
            binary = jobs.build("mpicc", "instructions", Path(scratch, "instructions"))
            launcher = ["mpirun", "-n", "2", "--bind-to", "none", *jobs.over_taglane(plugin)]
            found = count(launcher, ["--instr-atstart=no", binary, *fifos])
        counts |= {f"Open MPI {case}": n for case, n in found.items()}
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--native", type=Path, help="the program built from bench/src/main.rs")
    parser.add_argument("--plugin", type=Path, help="the folder with mca_pml_taglane.so")
    parser.add_argument("--base", type=Path, help="another build's `instructions` and `openmpi/`")
    args = parser.parse_args()
    if not (args.native or args.plugin):
        parser.error("give --native, --plugin or both")
    ours = count_build(args.native, args.plugin)
    base = args.base and count_build(
        args.native and args.base / "instructions", args.plugin and args.base / "openmpi"
    )
    print(f"{'instructions per message':24}{'now':>10}" + f"{'base':>10}{'ratio':>10}" * bool(base))
    for case, now in ours.items():
        beside = f"{base[case]:10.1f}{now / base[case]:10.3f}" if base else ""
        print(f"{case:24}{now:10.1f}{beside}")


if __name__ == "__main__":
    main()
