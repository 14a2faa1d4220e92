"""The largest arena that a schedule can use within its budget.

An arena is held whole throughout the step, so it has to fit beside the peak of all that the allocator still serves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .._core.problem import Problem, Step
from .._core.simulator import simulate
from .assign import aligned, first_fit, live_bytes
from .ranges import live_ranges

ALIGNMENT = 256  # what cuBLAS and cuDNN want
_CAPACITIES, _ROUNDS = 16, 8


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
    first, last, size = (np.array([found[part] for found in padded], np.int64) for part in range(3))
    for capacity in np.linspace(most, 0, _CAPACITIES, endpoint=False):
        priority = (last - first + 1) * np.sqrt(size)
        for _ in range(_ROUNDS):
            offsets = first_fit(padded, np.argsort(-priority, kind="stable").tolist(), int(capacity))
            placed = np.flatnonzero(offsets >= 0).tolist()
            nbytes = int((offsets + size)[placed].max(initial=0))
            outside = memory - live_bytes([ranges[at] for at in placed], len(steps))
            if nbytes + outside.max() <= budget_bytes:
                return ArenaPlan(
                    nbytes, {(ranges[at].first_step, ranges[at].values[0]): int(offsets[at]) for at in placed}
                )
            # What was left out at a step that is over the budget goes in earlier next time.
            over = np.concatenate(([0], np.cumsum(nbytes + outside > budget_bytes)))
            priority[(offsets < 0) & (over[last + 1] > over[first])] *= 3
    return ArenaPlan(0, {})
