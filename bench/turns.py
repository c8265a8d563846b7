"""Compare programs that take no placement probes, by launching them in turns.

The host of a virtual machine changes a time threefold from one second to the next. Launches that follow
each other mostly meet the same conditions, so a ratio is taken within each turn.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import comb
from statistics import median
from typing import TypeVar

Result = TypeVar("Result")

# With fewer, not even the least and the greatest ratio are a 95% confidence interval.
FEWEST_TURNS = 6


def in_turns(launches: Sequence[Callable[[], Result]], turns: int) -> list[list[Result]]:
    """Gives the results of each program. Every second turn runs them in reverse order."""
    results: list[list[Result]] = [[] for _ in launches]
    for turn in range(turns):
        for own, launch in list(zip(results, launches))[:: -1 if turn % 2 else 1]:
            own.append(launch())
    return results


def ratio_cells(ours: list[float], theirs: list[float]) -> str:
    """Two cells of a table: the median ratio, and its 95% confidence interval."""
    ratios = sorted(one / other for one, other in zip(ours, theirs))
    # The number of ratios below the true median is binomial. Each of its tails may have 2.5%.
    tails = accumulate(comb(len(ratios), below) for below in range(len(ratios)))
    outside = max(sum(40 * tail <= 2 ** len(ratios) for tail in tails) - 1, 0)
    return f"{median(ratios):.2f} | {ratios[outside]:.2f} to {ratios[-1 - outside]:.2f}"
