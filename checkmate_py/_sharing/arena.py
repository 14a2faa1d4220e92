"""The largest arena that a schedule can use within its budget.

An arena is held whole throughout the step, so it has to fit beside the peak of all that the allocator still serves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .._problem import Problem, Step
from .._simulator import simulate
from .assign import aligned, first_fit, live_bytes
from .ranges import live_ranges

ALIGNMENT = 256  # what cuBLAS and cuDNN want
_TRIES = 24


@dataclass(frozen=True)
class ArenaPlan:
    """`offsets` is keyed by a step's number and the value that it makes."""

    nbytes: int
    offsets: dict[tuple[int, str], int]


def plan_arena(
    problem: Problem, steps: Sequence[Step], budget_bytes: int, can_place: Callable[[int, str], bool]
) -> ArenaPlan:
    """`can_place` says whether a step can write a value into a buffer that it is given."""
    memory, results = np.array(simulate(problem, steps).memory_bytes), set(problem.results)
    ranges = [
        r for r in live_ranges(problem, steps) if results.isdisjoint(r.values) and can_place(r.first_step, r.values[0])
    ]
    padded = aligned(ranges, ALIGNMENT)
    inside = live_bytes(ranges, len(steps))
    most = min(budget_bytes - (memory - inside).max(), 1.1 * live_bytes(padded, 1).max())
    # Long lives go to the bottom, which leaves the fewest holes where memory is fullest.
    order = sorted(
        range(len(ranges)), key=lambda at: (ranges[at].first_step - ranges[at].last_step) * ranges[at].nbytes ** 0.5
    )
    for capacity in np.linspace(most, 0, _TRIES, endpoint=False):
        found = [(at, int(offset)) for at, offset in enumerate(first_fit(padded, order, int(capacity))) if offset >= 0]
        nbytes = max((offset + padded[at].nbytes for at, offset in found), default=0)
        outside = memory - live_bytes([ranges[at] for at, _ in found], len(steps))
        if nbytes + outside.max() <= budget_bytes:
            offsets = {(ranges[at].first_step, ranges[at].values[0]): offset for at, offset in found}
            return ArenaPlan(nbytes, offsets)
    return ArenaPlan(0, {})
