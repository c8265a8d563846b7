#!/usr/bin/env python3
"""Run Debian's LAMMPS and HPC Challenge over taglane's Open MPI components, ob1 and pml/ucx.

The figures are the applications' own, and each is the median of launches that take turns. This also
checks that HPC Challenge accepts its results, and that with taglane's collectives off LAMMPS prints
the numbers that it does with ob1, to the last digit.
"""

import argparse
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

from compare import OURS, UCX
from jobs import Command, output_of, over_taglane

# A Lennard-Jones crystal of 500 atoms that melts. With so few, communication matters.
MELT = """
units lj
lattice fcc 0.85
region cube block 0 5 0 5 0 5
create_box 1 cube
create_atoms 1 box
mass * 1
pair_style lj/cut 2.5
pair_coeff * * 1 1
velocity all create 3 2718 loop geom
neigh_modify delay 0 every 1 check yes
fix motion all nve
thermo_style custom step temp pe ke press
thermo_modify format float %.17g
thermo 10
run {steps}
"""

# HPL's order and block size, its grid, and then plain choices for its other parameters. HPC
# Challenge reads one value from each line, and sizes all its other tests by that order.
HPL = (
    "- - - 8 1 {order} 1 32 0 1 {rows} {columns} 16 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8 - 0 0 0 0"
)

# What to show of its summary. Those that end in "flops" or "GBytes" are rates.
HPCC_FIGURES = {
    "HPL, s": "HPL_time",
    "PTRANS, s": "PTRANS_time",
    "RandomAccess, s": "MPIRandomAccess_time",
    "FFT, s per Gflop": "MPIFFT_Gflops",
    "ring latency, us": "RandomlyOrderedRingLatency_usec",
    "ring, s per GB": "RandomlyOrderedRingBandwidth_GBytes",
}

Figures = dict[str, float]


def field(pattern: str, output: str) -> str:
    found = re.search(pattern, output, re.MULTILINE)
    return found[1] if found else sys.exit(f"{output}\nNothing there matches {pattern}")


def melt(mpirun: Command, folder: Path, steps: int) -> str:
    (folder / "melt").write_text(MELT.format(steps=steps))
    return output_of("LAMMPS", [*mpirun, "lmp", "-log", "none", "-in", str(folder / "melt")])


def lammps(mpirun: Command, folder: Path, args: argparse.Namespace, _ranks: int) -> Figures:
    output = melt(mpirun, folder, args.steps)
    return {
        "Comm, s": float(field(r"^Comm +\| +\S+ +\| +(\S+)", output)),
        "total, s": float(field(r"^Loop time of (\S+)", output)),
    }


def hpcc(mpirun: Command, folder: Path, args: argparse.Namespace, ranks: int) -> Figures:
    rows = max(n for n in range(1, ranks + 1) if ranks % n == 0 and n * n <= ranks)
    values = HPL.format(order=args.order, rows=rows, columns=ranks // rows).split()
    (folder / "hpccinf.txt").write_text("\n".join(values) + "\n")
    (folder / "hpccoutf.txt").unlink(missing_ok=True)
    # Bash times the ranks alone. It prints a line for each.
    timed = ["bash", "-c", "TIMEFORMAT='total %R'; { time hpcc; } 2>&1"]
    printed = output_of("HPC Challenge", [*mpirun, "--wdir", str(folder), *timed])
    output = (folder / "hpccoutf.txt").read_text()
    if field(r"^Success=(\d)", output) != "1" or "FAILED" in output:
        sys.exit(f"{output}\nHPC Challenge rejected its results")
    figures = {}
    for title, name in HPCC_FIGURES.items():
        value = float(field(rf"^{name}=(\S+)", output))
        figures[title] = 1 / value if name.endswith(("flops", "GBytes")) else value
    return figures | {"whole run, s": max(map(float, re.findall(r"total (\S+)", printed)))}


APPLICATIONS: dict[str, Callable[[Command, Path, argparse.Namespace, int], Figures]] = {
    "lmp": lammps,
    "hpcc": hpcc,
}


def contenders(ranks: int, plugin: Path) -> dict[str, Command]:
    """With more ranks than cores, Open MPI has pml/ucx yield too."""
    binding = ["core"] if ranks == 2 else ["none", "--oversubscribe"]
    flags = {
        "ob1": ["--mca", "pml", "ob1", "--mca", "btl", "self,vader"],
        "ucx": UCX.split(),
        OURS: over_taglane(plugin),
    }
    mpirun = ["mpirun", "-x", "OMP_NUM_THREADS=1", "-n", str(ranks), "--bind-to", *binding]
    return {name: mpirun + own for name, own in flags.items()}


def check_digits(launchers: dict[str, Command], folder: Path, steps: int) -> None:
    ours, theirs = (
        field(r"^ *Step .*\n((?: *\d+ .*\n){2,})Loop", melt(mpirun, folder, steps))
        for mpirun in ([*launchers[OURS], "--mca", "coll", "^taglane"], launchers["ob1"])
    )
    if ours != theirs:
        sys.exit(f"{ours}\n{theirs}\nWith our collectives off, LAMMPS's numbers differ from ob1's")
    print(f"With our collectives off, all {len(ours.splitlines())} lines of numbers equal ob1's.")


def report(title: str, launches: dict[str, list[Figures]]) -> None:
    print(f"{title:22}" + "".join(f"{name:>13}" for name in [*launches, f"{OURS}/best"]))
    for figure in launches[OURS][0]:
        row = {name: median(one[figure] for one in each) for name, each in launches.items()}
        ratio = row[OURS] / min(value for name, value in row.items() if name != OURS)
        cells = "".join(f"{value:13.4g}" for value in row.values())
        print(f"{figure:22}{cells}{ratio:13.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--plugin", type=Path, required=True, help="the folder with mca_pml_taglane.so")
    add("--launches", type=int, default=3, help="how often each contender runs")
    add("--only", choices=APPLICATIONS, help="run one application")
    add("--steps", type=int, default=1000, help="of the melt")
    add("--order", type=int, default=512, help="of HPL's matrix")
    add("ranks", type=int, nargs="*", default=[2, 8])
    args = parser.parse_args()
    programs = [args.only] if args.only else list(APPLICATIONS)
    if missing := [program for program in programs if not shutil.which(program)]:
        sys.exit(f"{missing[0]} was not found. Debian's packages are in bench/debian-packages.txt.")
    with tempfile.TemporaryDirectory() as scratch:
        for program in programs:
            for ranks in args.ranks:
                launchers = contenders(ranks, args.plugin)
                launches: dict[str, list[Figures]] = {name: [] for name in launchers}
                for _ in range(args.launches):
                    for name, mpirun in launchers.items():
                        figures = APPLICATIONS[program](mpirun, Path(scratch), args, ranks)
                        launches[name].append(figures)
                report(f"{program}, {ranks} ranks", launches)
                if program == "lmp":
                    check_digits(launchers, Path(scratch), args.steps)


if __name__ == "__main__":
    main()
