"""Launch contenders in turn, and keep the rounds that ran in one core placement (see bare.h)."""

import json
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from jobs import Command, output_of

ENOUGH_ROUNDS = 3
EXTRA_LAUNCHES = 40
SAME_PLACEMENT = 1.35  # Placements differ twofold or more.


class Round(NamedTuple):
    case: str
    ns: float
    probe_before: float  # Both probes are 0 where more than two ranks are busy.
    probe_after: float


Contender = Callable[[list[str]], list[Round]]  # Runs the cases that have these prefixes.
Table = dict[str, dict[str, float]]  # contender, case, nanoseconds


def self_probing(name: str, command: Command) -> Contender:
    """A program that prints its rounds as harness.h does."""

    def launch(prefixes: list[str]) -> list[Round]:
        rows = (line.split() for line in output_of(name, command + prefixes).splitlines())
        return [Round(row[0], *map(float, row[1:])) for row in rows if len(row) == 4]

    return launch


def native(name: str, taglane: str, floor: str | None) -> Contender:
    """`taglane bench`, which takes no probes: each case runs alone between two of `floor`'s."""
    known: dict[tuple[str, ...], list[str]] = {}

    def bench(prefixes: list[str]) -> dict[str, float]:
        return dict(json.loads(output_of(name, [taglane, "bench", "--json", *prefixes])))

    def probe() -> float:
        return float(output_of("the probe", [floor, "--probe"])) if floor else 0

    def run_alone(case: str) -> Round:
        before = probe()
        return Round(case, bench([case])[case], before, probe())

    def launch(prefixes: list[str]) -> list[Round]:
        # Only a run tells which cases the prefixes stand for.
        if tuple(prefixes) not in known:
            known[tuple(prefixes)] = list(bench(prefixes))
        return [run_alone(case) for case in known[tuple(prefixes)]]

    return launch


def like_for_like(rounds: list[Round], usual: float) -> dict[str, list[float]]:
    kept = defaultdict(list)
    for case, ns, *probes in rounds:
        if all(usual / SAME_PLACEMENT <= probe <= usual * SAME_PLACEMENT for probe in probes):
            kept[case].append(ns)
    return kept


def measure(
    contenders: dict[str, Contender], prefixes: list[str], launches: int
) -> tuple[Table, float, list[str]]:
    """Gives the medians, the usual probe, and the figures left out for want of rounds."""
    rounds: dict[str, list[Round]] = {name: [] for name in contenders}
    for _ in range(launches):
        for name, launch in contenders.items():
            rounds[name] += launch(prefixes)
    usual = median([one.probe_before for each in rounds.values() for one in each] or [0])
    table: Table = {}
    missing = []
    for name, launch in contenders.items():
        cases = list(dict.fromkeys(one.case for one in rounds[name]))
        for launches_left in range(EXTRA_LAUNCHES, -1, -1):
            kept = like_for_like(rounds[name], usual)
            short = [case for case in cases if len(kept[case]) < ENOUGH_ROUNDS]
            if not (short and launches_left):
                break
            rounds[name] += launch(short)
        table[name] = {case: median(kept[case]) for case in cases if case not in short}
        missing += [f"{case} over {name}" for case in short]
    return table, usual, missing
