"""Dynamic tensor rematerialization (Kirisame et al. 2021), simulated ahead of time.

When memory runs out it evicts the value with the least cost over size and staleness. The cost is that of the
value's op and of the evicted values that the op would need.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from ..index import Plan
from ..plans import keep_all, plain_plan, swap_variants
from ..task import Outcome, Task, solver

_SHORTLIST = 24  # only so many, the best by their own op's cost, get their whole cost worked out
_MOST_ANCESTORS = 64
_THRASHING = 4  # it gives up at this many times the steps
_BISECTIONS = 6


class _Runtime:
    def __init__(self, task: Task, plain: Plan) -> None:
        self.task, self.plain = task, plain
        index = self.index = task.index
        self.maker = {value: c for c in reversed(plain) for value in index.choices[c].outputs}
        self.last_read = {value: at for at, c in enumerate(plain) for value in index.choices[c].inputs}
        self.pinned = index.results | {v for v, c in self.maker.items() if index.once[index.choices[c].op]}
        # A value that cannot be made again stays while anything that is made from it may still be read.
        needed_until = dict(self.last_read)
        for c in reversed(plain):
            choice = index.choices[c]
            until = max((needed_until.get(v, 0) for v in choice.outputs if v not in self.pinned), default=0)
            needed_until.update((value, max(needed_until[value], until)) for value in choice.inputs)
        self.released: dict[int, list[int]] = defaultdict(list)
        for value in (self.pinned & needed_until.keys()) - index.results:
            self.released[needed_until[value]].append(value)
        self.most_steps = _THRASHING * (len(plain) + 100)
        self.plan: Plan = []
        self.there: set[int] = set()
        self.locks = np.zeros(len(index.sizes), int)
        self.held = 0
        self.now = 0.0
        self.used_at = np.zeros(len(index.sizes))
        self.evictable = np.zeros(len(index.sizes), bool)
        self.own_cost = np.zeros(len(index.sizes))
        for value, c in self.maker.items():
            self.own_cost[value] = index.choices[c].time / max(index.sizes[value], 1)

    def run(self) -> Plan | None:
        for at, c in enumerate(self.plain):
            self.task.clock.check()
            start = len(self.plan)
            if not self._compute(c):
                return None
            touched = (self.index.choices[step] for step in self.plan[start:])
            values = {value for choice in touched for value in choice.inputs + choice.outputs} - self.index.results
            dead = [v for v in values if self.last_read.get(v, -1) <= (-1 if v in self.pinned else at)]
            for value in dead + self.released[at]:
                self._remove(value)
        return self.plan if self.index.results <= self.there else None

    def _compute(self, c: int) -> bool:
        pending = [c]
        self._lock(c, 1)
        while pending:
            choice = self.index.choices[pending[-1]]
            gone = next((value for value in choice.inputs if value not in self.there), None)
            if gone is not None:
                if self.index.once[self.index.choices[self.maker[gone]].op] or len(pending) > len(self.plain):
                    return False
                pending.append(self.maker[gone])
                self._lock(pending[-1], 1)
                continue
            for value in choice.outputs:
                self._remove(value)
            if not self._make_room(choice.extra_bytes) or len(self.plan) >= self.most_steps:
                return False
            self.plan.append(pending.pop())
            self.now += choice.time
            self._remove(choice.overwrites)
            for value in choice.outputs:
                self.there.add(value)
                self.held += self.index.sizes[value]
                self.evictable[value] = value not in self.pinned and self.index.sizes[value] > 0
            self.used_at[list(choice.inputs + choice.outputs)] = self.now
            self._lock(self.plan[-1], -1)
        return True

    def _lock(self, c: int, change: int) -> None:
        self.locks[list(self.index.choices[c].inputs)] += change

    def _remove(self, value: int) -> None:
        if value in self.there:
            self.there.remove(value)
            self.held -= self.index.sizes[value]
            self.evictable[value] = False

    def _make_room(self, extra_bytes: int) -> bool:
        while self.held + extra_bytes > self.task.budget_bytes:
            values = np.flatnonzero(self.evictable & (self.locks == 0))
            if not len(values):
                return False
            staleness = self.now - self.used_at[values] + 1e-12
            shortlist = np.argsort(self.own_cost[values] / staleness, kind="stable")[:_SHORTLIST]
            scores = [
                self._cost(v) / self.index.sizes[v] / s
                for v, s in zip(values[shortlist], staleness[shortlist], strict=True)
            ]
            self._remove(int(values[shortlist[np.argmin(scores)]]))
        return True

    def _cost(self, value: int) -> float:
        steps = [self.maker[value]]
        for c in steps:
            if len(steps) < _MOST_ANCESTORS:
                gone = (self.maker[v] for v in self.index.choices[c].inputs if v not in self.there)
                steps += [other for other in dict.fromkeys(gone) if other not in steps]
        return self.index.time(steps)


def _evicting(task: Task) -> Plan | None:
    plain = plain_plan(task.index)
    plan = plain and _Runtime(task, plain).run()
    return plan and swap_variants(task.index, plan)


def _floor(task: Task) -> Plan | None:
    best = keep_all(task.index)
    low, high = 0, task.index.peak(best or [])
    for _ in range(_BISECTIONS if best else 0):
        middle = (low + high) // 2
        plan = _evicting(replace(task, budget_bytes=middle))
        low, high = (middle, high) if plan is None else (low, middle)
        best = task.best([best, plan])
    return best


@solver("dtr", _floor, direct=True)
def dtr(task: Task) -> Outcome:
    eager = keep_all(task.index)
    return Outcome(eager if task.fits(eager) else _evicting(task))
