#!/usr/bin/env python3
"""Time SCALE-RM's halo exchange from Fortran and from Rust, and print the table of docs/fortran.md.

`make compare-fortran` builds the two programs and runs this. turns.py has the method.
"""

import argparse
import re
import sys
from functools import partial
from statistics import median

from jobs import output_of
from turns import FEWEST_TURNS, in_turns, ratio_cells

RESULT = re.compile(r"(\d+) x (\d+) x (\d+): every cell is right; (\S+) us")
EXCHANGES = "100"


def launch(taglane: str, program: str) -> dict[str, float]:
    """Gives the microseconds of an exchange, for each shape."""
    output = output_of(program, [taglane, "run", "-n", "2", "--bind", "--", program, EXCHANGES])
    times = {", ".join(found[:3]): float(found[3]) for found in RESULT.findall(output)}
    if not times:
        sys.exit(f"{program} printed no result")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("taglane", "fortran", "rust"):
        parser.add_argument(name, help="the path of this program")
    parser.add_argument("--launches", type=int, default=100, help="how often each program runs")
    given = parser.parse_args()
    if given.launches < FEWEST_TURNS:
        parser.error(f"--launches must be at least {FEWEST_TURNS}")
    programs = [partial(launch, given.taglane, each) for each in (given.fortran, given.rust)]
    fortran, rust = in_turns(programs, given.launches)
    print("| KMAX, IMAX, JMAX | Fortran, µs | Rust, µs | Ratio | 95% interval |")
    print("|---|--:|--:|--:|--:|")
    for shape in rust[0]:
        ours, theirs = ([times[shape] for times in launches] for launches in (fortran, rust))
        print(
            f"| {shape} | {median(ours):.1f} | {median(theirs):.1f} | {ratio_cells(ours, theirs)} |"
        )


if __name__ == "__main__":
    main()
