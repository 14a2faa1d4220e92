"""A lower bound on the time of every valid schedule, in any order and with any variants.

Take some required ops, the *cuts*, each of which cannot run before the one before it. Their first runs split any
schedule into phases. Whatever a phase reads was made in it or held across the cut before it, and what is held at
a cut fits in the budget beside that step. The least time under those rules alone is a small integer program: it
knows nothing of order or memory inside a phase, so no schedule can beat it.
"""

from collections import defaultdict
from itertools import pairwise
from typing import Any

import pulp

from .bounds import first_run_variants, step_bytes
from .ilp import backends
from .index import Index, Plan
from .plans import plain_plan, turn_of
from .task import Clock, OutOfTime

_TRIES = 8
_MOST_INTEGER = 6000  # ops times phases. Past it the LP is solved, which is tight where no one value weighs much
_SAFETY = 1e-6  # of the bound and of the budget, against the back end's tolerances


def runnable_without(index: Index, op: int) -> set[int]:
    """The variants that can run before `op` ever has."""
    usable = [c for other, group in enumerate(index.useful) if other != op for c in group]
    missing = {c: len(index.choices[c].inputs) for c in usable}
    readers = defaultdict(list)
    for c in usable:
        for value in index.choices[c].inputs:
            readers[value].append(c)
    runnable, made = [c for c in usable if not missing[c]], set[int]()
    for c in runnable:
        for value in set(index.choices[c].outputs) - made:
            made.add(value)
            for reader in readers[value]:
                missing[reader] -= 1
                if not missing[reader]:
                    runnable.append(reader)
    return set(runnable)


def choose_cuts(index: Index, plan: Plan, count: int, clock: Clock) -> list[int]:
    """The start of backward, and the first runs at which `plan` is fullest in each of `count` - 1 stretches."""
    plain = plain_plan(index) or plan
    first_run = {index.choices[c].op: at for at, c in reversed(list(enumerate(plan)))}
    required = sorted((op for op in first_run if not index.optional[op]), key=first_run.__getitem__)
    turn = index.choices[plain[turn_of(index, plain)]].op if plain else None
    if turn not in required:
        return required[:1]
    memory, later = index.memory(plan), required[required.index(turn) :]
    stretches = (
        later[len(later) * at // (count - 1) : len(later) * (at + 1) // (count - 1)] for at in range(count - 1)
    )
    cuts, before_last = [turn], runnable_without(index, turn)
    for stretch in stretches:
        for op in sorted(stretch, key=lambda op: -memory[first_run[op]])[:_TRIES]:
            if clock.left_s() <= 0 or op == cuts[-1] or not before_last.isdisjoint(index.useful[op]):
                continue
            # An op that little waits for, such as a weight's gradient, could be put off, and cuts nothing.
            before, rest = runnable_without(index, op), later[later.index(op) :]
            if 2 * sum(before.isdisjoint(index.useful[other]) for other in rest) >= len(rest):
                cuts, before_last = [*cuts, op], before
                break
    return cuts


def cut_bound(index: Index, budget_bytes: int, cuts: list[int], clock: Clock) -> float:
    """Infinite if it proves that nothing fits, and 0 if the time ran out first."""
    try:
        program = _Relaxation(index, budget_bytes, cuts, clock)
    except OutOfTime:
        return 0.0
    return max(backends.run(program.model, clock).bound * program.unit * (1 - _SAFETY), 0.0)


class _Relaxation:
    def __init__(self, index: Index, budget_bytes: int, cuts: list[int], clock: Clock) -> None:
        self.index, self.budget_bytes = index, budget_bytes
        self.model = pulp.LpProblem("cuts", pulp.LpMinimize)
        self._category = pulp.LpInteger if len(index.of_op) * (len(cuts) + 1) <= _MOST_INTEGER else pulp.LpContinuous
        self.unit = sum(choice.time for choice in index.choices) / len(index.choices) or 1.0
        self._runs: dict[int, list[Any]] = defaultdict(list)
        self._times: list[tuple[Any, float]] = [(self.model.add_variable("nothing", 0, 0), 0)]
        supply: dict[int, list[Any]] = defaultdict(list)
        for phase, cut in enumerate([*cuts, None]):
            clock.check()
            possible = set(range(len(index.choices))) if cut is None else runnable_without(index, cut)
            self._phase(phase, possible, supply, clock)
            if cut is not None:
                supply = self._cut(phase, cut, supply)
        for value in index.results:
            self.model.addConstraint(pulp.lpSum(supply[value]) >= 1)
        for op, optional in enumerate(index.optional):
            if not optional:
                self.model.addConstraint(pulp.lpSum(self._runs[op]) >= 1)
            if index.once[op] and len(self._runs[op]) > 1:
                self.model.addConstraint(pulp.lpSum(self._runs[op]) <= 1)
        self.model.setObjective(pulp.LpAffineExpression(self._times))

    def _run(self, name: str, c: int) -> Any:
        run = self.model.add_variable(name, 0, 1, self._category)
        self._runs[self.index.choices[c].op].append(run)
        self._times.append((run, self.index.choices[c].time / self.unit))
        return run

    def _phase(self, phase: int, possible: set[int], supply: dict[int, list[Any]], clock: Clock) -> None:
        """Adds to `supply`, which holds for each value the ways in which it can be there in this phase."""
        index, carried = self.index, {value: list(ways) for value, ways in supply.items()}
        runs: list[dict[int, Any]] = []
        for group in index.useful:
            cheapest = {}
            for c in sorted(possible.intersection(group), key=lambda c: (-index.choices[c].time, c)):
                if step_bytes(index, c) <= self.budget_bytes:
                    cheapest[index.choices[c].inputs, index.choices[c].outputs] = c
            runs.append({c: self._run(f"x_{phase}_{c}", c) for c in cheapest.values()})
        makers: dict[int, list[tuple[int, Any]]] = defaultdict(list)
        for c, run in (item for of_op in runs for item in of_op.items()):
            for value in index.choices[c].outputs:
                makers[value].append((c, run))
                supply[value].append(run)
        for op, of_op in enumerate(runs):
            clock.check()
            # Of several runs in one phase, one would do here if its outputs include the others'.
            outputs = sorted((set(index.choices[c].outputs) for c in of_op), key=len)
            nested = all(a <= b for a, b in pairwise(outputs))
            for together in [of_op] if nested or index.once[op] else [{c: run} for c, run in of_op.items()]:
                if len(together) > 1:
                    self.model.addConstraint(pulp.lpSum(together.values()) <= 1)
                for value in dict.fromkeys(v for c in together for v in index.choices[c].inputs):
                    reading = pulp.lpSum(run for c, run in together.items() if value in index.choices[c].inputs)
                    ways = self._ways(op, makers[value], carried)
                    self.model.addConstraint(reading <= pulp.lpSum([*carried.get(value, ()), *ways]))

    def _ways(self, reader: int, makers: list[tuple[int, Any]], carried: dict[int, list[Any]]) -> list[Any]:
        """A value cannot be packed from what is unpacked from that very packing, unless the packing was held."""
        index, ways = self.index, []
        for c, run in makers:
            op = index.choices[c].op
            single = len(index.useful[op]) == len(index.useful[reader]) == 1
            circular = (v for v in index.choices[c].inputs if single and index.producers[v] == index.useful[reader])
            packed = next(circular, None)
            ways += [run] if packed is None else carried.get(packed, [])
        return ways

    def _cut(self, phase: int, cut: int, supply: dict[int, list[Any]]) -> dict[int, list[Any]]:
        index, scale = self.index, max(self.budget_bytes, 1)
        held = {
            value: self.model.add_variable(f"h_{phase}_{value}", 0, 1, self._category)
            for value, ways in supply.items()
            if ways
        }
        for value, holds in held.items():
            self.model.addConstraint(holds <= pulp.lpSum(supply[value]))
        runs = {c: self._run(f"c_{phase}_{c}", c) for c in first_run_variants(index, cut)}
        self.model.addConstraint(pulp.lpSum(runs.values()) == 1)
        after: dict[int, list[Any]] = defaultdict(list, {value: [holds] for value, holds in held.items()})
        for value in {v for c in runs for v in index.choices[c].inputs}:
            reading = pulp.lpSum(run for c, run in runs.items() if value in index.choices[c].inputs)
            self.model.addConstraint(reading <= held.get(value, 0))
        for c, run in runs.items():
            for value in index.choices[c].outputs:
                after[value].append(run)
        memory = [(holds, index.sizes[value] / scale) for value, holds in held.items()]
        memory += [(run, index.choices[c].extra_bytes / scale) for c, run in runs.items()]
        self.model.addConstraint(pulp.LpAffineExpression(memory) <= self.budget_bytes / scale * (1 + _SAFETY))
        return after
