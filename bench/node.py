#!/usr/bin/env python3
"""Show what a rank costs as its node fills, over taglane's Open MPI component and over ob1.

Every rank exchanges 1 KiB with every other. Memory is the proportional set and the page tables.
The contenders take turns, and a figure is the median of their launches.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from jobs import Command, build, output_of, over_taglane

COLUMNS = ["memory, KiB", "CPU in the exchange, ms", "CPU since launch, ms"]


def launch(ranks: int, flags: Command, program: str) -> list[float]:
    command = ["mpirun", "-n", str(ranks), "--oversubscribe", "--bind-to", "none", *flags, program]
    output = output_of(f"a job of {ranks}", command)
    line = next(line for line in output.splitlines() if line.startswith("node "))
    return [float(word) for word in line.split()[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plugin", type=Path, required=True, help="mca_pml_taglane.so's folder")
    parser.add_argument("--launches", type=int, default=3, help="how often each contender runs")
    parser.add_argument("ranks", type=int, nargs="*", default=[16, 64, 128, 256])
    args = parser.parse_args()
    contenders = [["--mca", "pml", "ob1", "--mca", "btl", "self,vader"], over_taglane(args.plugin)]
    print(f"{'':6}" + "".join(f"{title:>27}" for title in COLUMNS))
    print(f"{'ranks':>6}" + f"{'ob1':>11}{'taglane':>9}{'ratio':>7}" * len(COLUMNS))
    with tempfile.TemporaryDirectory() as scratch:
        program = build("mpicc", "node", Path(scratch) / "node")
        for ranks in args.ranks:
            turns = [[launch(ranks, f, program) for f in contenders] for _ in range(args.launches)]
            theirs, ours = (map(median, zip(*runs)) for runs in zip(*turns))
            cells = (f"{ob1:11.1f}{own:9.1f}{own / ob1:7.2f}" for ob1, own in zip(theirs, ours))
            print(f"{ranks:6}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
