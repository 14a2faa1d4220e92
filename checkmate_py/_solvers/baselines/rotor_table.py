"""The dynamic program of Beaumont, Eyraud-Dubois, Herrmann, Joly and Shilova (2019) for heterogeneous chains.

It is optimal among persistent schedules: those in which a checkpoint stays until its backward.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._core.jit import jit
from ..chain import Action
from ..clock import Clock


class Costs(NamedTuple):
    """One entry for each group, with memory in whole slots. No figure includes the group's own input."""

    time: Any  # of forward
    output: Any  # the paper's a
    saved: Any  # a-bar: the output, and all that backward needs
    gradient: Any  # delta: what backward holds on reaching this group
    bare_peak: Any  # of a forward that keeps only the output
    saving_peak: Any  # of a forward that keeps `saved`
    backward_peak: Any  # with `saved` and `gradient`


_CELL_S = 1e-9  # what it usually takes to try one split for one number of slots


@jit()
def fill(costs: Costs, best: Any, split: Any, t: int) -> None:
    """best[row(s, t), m] is the least forward time to reverse groups s..t in m slots; split 0 means save s whole."""
    base, slots = t * (t + 1) // 2, best.shape[1]
    for s in range(t, -1, -1):
        row = base + s
        for m in range(max(costs.gradient[t] + costs.saving_peak[s], costs.backward_peak[s], costs.saved[s]), slots):
            best[row, m] = costs.time[s] + (best[row + 1, m - costs.saved[s]] if s < t else 0.0)
        advance, need = 0.0, 0
        for k in range(s + 1, t + 1):
            advance += costs.time[k - 1]
            need = max(need, costs.bare_peak[k - 1] + (costs.output[k - 2] if k - 1 > s else 0))
            left, held = (k - 1) * k // 2 + s, costs.output[k - 1]
            for m in range(max(costs.gradient[t] + need, held), slots):
                time = advance + best[base + k, m - held] + best[left, m]
                if time < best[row, m]:
                    best[row, m], split[row, m] = time, k


class Table:
    def __init__(self, costs: Costs, slots: int, clock: Clock | None = None) -> None:
        self.costs, count = costs, len(costs.time)
        self._best = np.empty((count * (count + 1) // 2, slots + 1))
        self._split = np.zeros(self._best.shape, np.int16)
        for t in range(count):
            (clock or Clock()).check(_CELL_S * t * t / 2 * slots)
            self._best[t * (t + 1) // 2 :][: t + 1] = np.inf
            fill(costs, self._best, self._split, t)

    @property
    def times(self) -> np.ndarray:
        """The least forward time of the whole chain, for each number of slots."""
        return self._best[-len(self.costs.time)]

    def actions(self, slots: int) -> Iterator[Action]:
        pending: list[tuple[int, int, int] | Action] = [(0, len(self.costs.time) - 1, slots)]
        while pending:
            item = pending.pop()
            if len(item) == 2:
                yield item
                continue
            s, t, m = item
            if k := int(self._split[t * (t + 1) // 2 + s, m]):
                yield from (("F", at) for at in range(s, k))
                pending += [(s, k - 1, m), (k, t, m - self.costs.output[k - 1])]
            else:
                yield "F", s
                pending += [("B", s), *([(s + 1, t, m - self.costs.saved[s])] if s < t else [])]
