"""Dynamic tensor rematerialization (Kirisame et al. 2021), simulated ahead of time.

When memory runs out it evicts the value with the least cost over size and staleness. The cost is that of the
value's op and of the evicted values that the op would need.
"""

import contextlib
from collections import defaultdict
from dataclasses import replace

import numpy as np

from ..clock import STEP_S, OutOfTime
from ..numbered import Plan
from ..plans import keep_all, plain_plan, swap_variants
from ..task import Outcome, Task, solver

_SHORTLIST = 24  # only so many, the best by their own op's cost, get their whole cost worked out
_MOST_ANCESTORS = 64
_THRASHING = 4  # it gives up at this many times the steps
_BISECTIONS = 6
_EVICTION_S, _VALUE_S, _ANCESTOR_S = 4e-5, 2e-8, 6e-7  # what an eviction usually takes, and more for each of these


class _Runtime:
    def __init__(self, task: Task, plain: Plan) -> None:
        self.task, self.plain = task, plain
        numbered = self.numbered = task.numbered
        self.maker = {value: k for k in reversed(plain) for value in numbered.variants[k].outputs}
        self.last_read = {value: at for at, k in enumerate(plain) for value in numbered.variants[k].inputs}
        self.pinned = numbered.results | {v for v, k in self.maker.items() if numbered.once[numbered.variants[k].op]}
        # A value that cannot be made again stays while anything that is made from it may still be read.
        needed_until = dict(self.last_read)
        for k in reversed(plain):
            variant = numbered.variants[k]
            until = max((needed_until.get(v, 0) for v in variant.outputs if v not in self.pinned), default=0)
            needed_until.update((value, max(needed_until[value], until)) for value in variant.inputs)
        self.released: dict[int, list[int]] = defaultdict(list)
        for value in (self.pinned & needed_until.keys()) - numbered.results:
            self.released[needed_until[value]].append(value)
        self.most_steps = _THRASHING * (len(plain) + 100)
        self.plan: Plan = []
        self.there: set[int] = set()
        self.locks = np.zeros(len(numbered.sizes), int)
        self.held = 0
        self.now = 0.0
        self.used_at = np.zeros(len(numbered.sizes))
        self.evictable = np.zeros(len(numbered.sizes), bool)
        self.own_cost = np.zeros(len(numbered.sizes))
        for value, k in self.maker.items():
            self.own_cost[value] = numbered.variants[k].time / max(numbered.sizes[value], 1)

    def run(self) -> Plan | None:
        for at, k in enumerate(self.plain):
            start = len(self.plan)
            if not self._compute(k):
                return None
            touched = (self.numbered.variants[step] for step in self.plan[start:])
            values = {
                value for variant in touched for value in variant.inputs + variant.outputs
            } - self.numbered.results
            dead = [v for v in values if self.last_read.get(v, -1) <= (-1 if v in self.pinned else at)]
            for value in dead + self.released[at]:
                self._remove(value)
        return self.plan if self.numbered.results <= self.there else None

    def _compute(self, k: int) -> bool:
        pending = [k]
        self._lock(k, 1)
        while pending:
            self.task.clock.check(2 * STEP_S)
            variant = self.numbered.variants[pending[-1]]
            gone = next((value for value in variant.inputs if value not in self.there), None)
            if gone is not None:
                if self.numbered.once[self.numbered.variants[self.maker[gone]].op] or len(pending) > len(self.plain):
                    return False
                pending.append(self.maker[gone])
                self._lock(pending[-1], 1)
                continue
            for value in variant.outputs:
                self._remove(value)
            if not self._make_room(variant.extra_bytes) or len(self.plan) >= self.most_steps:
                return False
            self.plan.append(pending.pop())
            self.now += variant.time
            self._remove(variant.overwrites)
            for value in variant.outputs:
                self.there.add(value)
                self.held += self.numbered.sizes[value]
                self.evictable[value] = value not in self.pinned and self.numbered.sizes[value] > 0
            self.used_at[list(variant.inputs + variant.outputs)] = self.now
            self._lock(self.plan[-1], -1)
        return True

    def _lock(self, k: int, change: int) -> None:
        self.locks[list(self.numbered.variants[k].inputs)] += change

    def _remove(self, value: int) -> None:
        if value in self.there:
            self.there.remove(value)
            self.held -= self.numbered.sizes[value]
            self.evictable[value] = False

    def _make_room(self, extra_bytes: int) -> bool:
        while self.held + extra_bytes > self.task.budget_bytes:
            self.task.clock.check(_EVICTION_S + _VALUE_S * len(self.locks))
            values = np.flatnonzero(self.evictable & (self.locks == 0))
            if not len(values):
                return False
            staleness = self.now - self.used_at[values] + 1e-12
            shortlist = np.argsort(self.own_cost[values] / staleness, kind="stable")[:_SHORTLIST]
            scores = [
                self._cost(v) / self.numbered.sizes[v] / s
                for v, s in zip(values[shortlist], staleness[shortlist], strict=True)
            ]
            self._remove(int(values[shortlist[np.argmin(scores)]]))
        return True

    def _cost(self, value: int) -> float:
        steps, variants = [self.maker[value]], self.numbered.variants
        seen = set(steps)
        for k in steps:
            if len(steps) >= _MOST_ANCESTORS:
                break
            for gone in variants[k].inputs:
                if gone not in self.there and (other := self.maker[gone]) not in seen:
                    seen.add(other)
                    steps.append(other)
        self.task.clock.check(_ANCESTOR_S * (len(steps) + 4))
        return self.numbered.time(steps)


def _evicting(task: Task) -> Plan | None:
    task.check_plan()
    plain = plain_plan(task.numbered)
    plan = plain and _Runtime(task, plain).run()
    return plan and swap_variants(task.numbered, plan)


def _floor(task: Task) -> Plan | None:
    best = keep_all(task.numbered)
    low, high = 0, task.numbered.peak(best or [])
    with contextlib.suppress(OutOfTime):
        for _ in range(_BISECTIONS if best else 0):
            middle = (low + high) // 2
            plan = _evicting(replace(task, budget_bytes=middle))
            low, high = (middle, high) if plan is None else (low, middle)
            best = task.best([best, plan])
    return best


@solver("dtr", _floor, direct=True)
def dtr(task: Task) -> Outcome:
    eager = keep_all(task.numbered)
    return Outcome(eager if task.fits(eager) else _evicting(task))
