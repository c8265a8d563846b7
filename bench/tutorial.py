#!/usr/bin/env python3
"""Time the four versions of the tutorial's stencil code, and print the table of docs/tutorial.md.

It uses the install that PATH, LD_LIBRARY_PATH and PKG_CONFIG_PATH lead to, as the tutorial does.
turns.py has the method.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from jobs import HERE, Command, output_of
from turns import FEWEST_TURNS, in_turns, ratio_cells

SOURCES = HERE.parent / "docs" / "tutorial"
RESULT = re.compile(r"checksum (\S+), exchange (\S+) us")


def versions(scratch: Path) -> dict[str, Command]:
    def build(exchange: str, *flags: str) -> list[str]:
        sources = [SOURCES / "stencil.c", SOURCES / f"{exchange}.c"]
        subprocess.run(["mpicc", "-O3", *sources, "-o", scratch / exchange, *flags], check=True)
        return ["-n", "2", str(scratch / exchange)]

    library = subprocess.check_output(["pkg-config", "--cflags", "--libs", "taglane"], text=True)
    nonblocking = build("nonblocking")
    return {
        "1. Nonblocking, over ob1": ["mpirun", "--mca", "pml", "ob1", *nonblocking],
        "2. The same over taglane": ["taglane", "mpirun", *nonblocking],
        "3. Persistent requests": ["taglane", "mpirun", *build("persistent")],
        "4. A halo plan": ["mpirun", *build("plan", *library.split())],
    }


def launch(name: str, command: Command) -> tuple[str, float]:
    """Gives the checksum, and the microseconds of an exchange."""
    result = RESULT.search(output_of(name, command))
    if not result:
        sys.exit(f"{name} printed no result")
    return result[1], float(result[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=30, help="how often each version runs")
    launches = parser.parse_args().launches
    if launches < FEWEST_TURNS:
        parser.error(f"--launches must be at least {FEWEST_TURNS}")
    with tempfile.TemporaryDirectory() as scratch:
        commands = versions(Path(scratch))
        results = in_turns([partial(launch, *version) for version in commands.items()], launches)
    if len({checksum for own in results for checksum, _ in own}) != 1:
        sys.exit("The versions computed different fields.")
    times = [[time for _, time in own] for own in results]
    print("| Version | Exchange, µs | Over the step before | 95% interval |\n|---|--:|--:|--:|")
    for step, (name, own) in enumerate(zip(commands, times)):
        gain = ratio_cells(own, times[step - 1]) if step else "|"
        print(f"| {name} | {median(own):.1f} | {gain} |")


if __name__ == "__main__":
    main()
