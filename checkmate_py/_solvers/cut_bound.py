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
from .numbered import NumberedProblem, Plan
from .plans import plain_plan, turn_of
from .task import Clock, OutOfTime

_TRIES = 8
_MOST_INTEGER = 6000  # ops times phases. Past it the LP is solved, which is tight where no one value weighs much
_SAFETY = 1e-6  # of the bound and of the budget, against the back end's tolerances


def runnable_without(numbered: NumberedProblem, op: int) -> set[int]:
    """The variants that can run before `op` ever has."""
    usable = [k for other, group in enumerate(numbered.useful) if other != op for k in group]
    missing = {k: len(numbered.variants[k].inputs) for k in usable}
    readers = defaultdict(list)
    for k in usable:
        for value in numbered.variants[k].inputs:
            readers[value].append(k)
    runnable, made = [k for k in usable if not missing[k]], set[int]()
    for k in runnable:
        for value in set(numbered.variants[k].outputs) - made:
            made.add(value)
            for reader in readers[value]:
                missing[reader] -= 1
                if not missing[reader]:
                    runnable.append(reader)
    return set(runnable)


def choose_cuts(numbered: NumberedProblem, plan: Plan, count: int, clock: Clock) -> list[int]:
    """The start of backward, and the first runs at which `plan` is fullest in each of `count` - 1 stretches."""
    plain = plain_plan(numbered) or plan
    first_run = {numbered.variants[k].op: at for at, k in reversed(list(enumerate(plan)))}
    required = sorted((op for op in first_run if not numbered.optional[op]), key=first_run.__getitem__)
    turn = numbered.variants[plain[turn_of(numbered, plain)]].op if plain else None
    if turn not in required:
        return required[:1]
    memory, later = numbered.memory(plan), required[required.index(turn) :]
    stretches = (
        later[len(later) * at // (count - 1) : len(later) * (at + 1) // (count - 1)] for at in range(count - 1)
    )
    cuts, before_last = [turn], runnable_without(numbered, turn)
    for stretch in stretches:
        for op in sorted(stretch, key=lambda op: -memory[first_run[op]])[:_TRIES]:
            if clock.left_s() <= 0 or op == cuts[-1] or not before_last.isdisjoint(numbered.useful[op]):
                continue
            # An op that little waits for, such as a weight's gradient, could be put off, and cuts nothing.
            before, rest = runnable_without(numbered, op), later[later.index(op) :]
            if 2 * sum(before.isdisjoint(numbered.useful[other]) for other in rest) >= len(rest):
                cuts, before_last = [*cuts, op], before
                break
    return cuts


def cut_bound(numbered: NumberedProblem, budget_bytes: int, cuts: list[int], clock: Clock) -> float:
    """Infinite if it proves that nothing fits, and 0 if the time ran out first."""
    try:
        milp = _Relaxation(numbered, budget_bytes, cuts, clock)
    except OutOfTime:
        return 0.0
    return max(backends.run(milp.model, clock).bound * milp.unit * (1 - _SAFETY), 0.0)


class _Relaxation:
    def __init__(self, numbered: NumberedProblem, budget_bytes: int, cuts: list[int], clock: Clock) -> None:
        self.numbered, self.budget_bytes = numbered, budget_bytes
        self.model = pulp.LpProblem("cuts", pulp.LpMinimize)
        self._category = pulp.LpInteger if len(numbered.of_op) * (len(cuts) + 1) <= _MOST_INTEGER else pulp.LpContinuous
        self.unit = sum(variant.time for variant in numbered.variants) / len(numbered.variants) or 1.0
        self._runs: dict[int, list[Any]] = defaultdict(list)
        self._times: list[tuple[Any, float]] = [(self.model.add_variable("nothing", 0, 0), 0)]
        supply: dict[int, list[Any]] = defaultdict(list)
        for phase, cut in enumerate([*cuts, None]):
            clock.check()
            possible = set(range(len(numbered.variants))) if cut is None else runnable_without(numbered, cut)
            self._phase(phase, possible, supply, clock)
            if cut is not None:
                supply = self._cut(phase, cut, supply)
        for value in numbered.results:
            self.model.addConstraint(pulp.lpSum(supply[value]) >= 1)
        for op, optional in enumerate(numbered.optional):
            if not optional:
                self.model.addConstraint(pulp.lpSum(self._runs[op]) >= 1)
            if numbered.once[op] and len(self._runs[op]) > 1:
                self.model.addConstraint(pulp.lpSum(self._runs[op]) <= 1)
        self.model.setObjective(pulp.LpAffineExpression(self._times))

    def _run(self, name: str, k: int) -> Any:
        run = self.model.add_variable(name, 0, 1, self._category)
        self._runs[self.numbered.variants[k].op].append(run)
        self._times.append((run, self.numbered.variants[k].time / self.unit))
        return run

    def _phase(self, phase: int, possible: set[int], supply: dict[int, list[Any]], clock: Clock) -> None:
        """Adds to `supply`, which holds for each value the ways in which it can be there in this phase."""
        numbered, carried = self.numbered, {value: list(ways) for value, ways in supply.items()}
        runs: list[dict[int, Any]] = []
        for group in numbered.useful:
            cheapest = {}
            for k in sorted(possible.intersection(group), key=lambda k: (-numbered.variants[k].time, k)):
                if step_bytes(numbered, k) <= self.budget_bytes:
                    cheapest[numbered.variants[k].inputs, numbered.variants[k].outputs] = k
            runs.append({k: self._run(f"x_{phase}_{k}", k) for k in cheapest.values()})
        makers: dict[int, list[tuple[int, Any]]] = defaultdict(list)
        for k, run in (item for of_op in runs for item in of_op.items()):
            for value in numbered.variants[k].outputs:
                makers[value].append((k, run))
                supply[value].append(run)
        for op, of_op in enumerate(runs):
            clock.check()
            # Of several runs in one phase, one would do here if its outputs include the others'.
            outputs = sorted((set(numbered.variants[k].outputs) for k in of_op), key=len)
            nested = all(a <= b for a, b in pairwise(outputs))
            for together in [of_op] if nested or numbered.once[op] else [{k: run} for k, run in of_op.items()]:
                if len(together) > 1:
                    self.model.addConstraint(pulp.lpSum(together.values()) <= 1)
                for value in dict.fromkeys(v for k in together for v in numbered.variants[k].inputs):
                    reading = pulp.lpSum(run for k, run in together.items() if value in numbered.variants[k].inputs)
                    ways = self._ways(op, makers[value], carried)
                    self.model.addConstraint(reading <= pulp.lpSum([*carried.get(value, ()), *ways]))

    def _ways(self, reader: int, makers: list[tuple[int, Any]], carried: dict[int, list[Any]]) -> list[Any]:
        """A value cannot be packed from what is unpacked from that very packing, unless the packing was held."""
        numbered, ways = self.numbered, []
        for k, run in makers:
            op = numbered.variants[k].op
            single = len(numbered.useful[op]) == len(numbered.useful[reader]) == 1
            circular = (
                v for v in numbered.variants[k].inputs if single and numbered.producers[v] == numbered.useful[reader]
            )
            packed = next(circular, None)
            ways += [run] if packed is None else carried.get(packed, [])
        return ways

    def _cut(self, phase: int, cut: int, supply: dict[int, list[Any]]) -> dict[int, list[Any]]:
        numbered, scale = self.numbered, max(self.budget_bytes, 1)
        held = {
            value: self.model.add_variable(f"h_{phase}_{value}", 0, 1, self._category)
            for value, ways in supply.items()
            if ways
        }
        for value, holds in held.items():
            self.model.addConstraint(holds <= pulp.lpSum(supply[value]))
        runs = {k: self._run(f"c_{phase}_{k}", k) for k in first_run_variants(numbered, cut)}
        self.model.addConstraint(pulp.lpSum(runs.values()) == 1)
        after: dict[int, list[Any]] = defaultdict(list, {value: [holds] for value, holds in held.items()})
        for value in {v for k in runs for v in numbered.variants[k].inputs}:
            reading = pulp.lpSum(run for k, run in runs.items() if value in numbered.variants[k].inputs)
            self.model.addConstraint(reading <= held.get(value, 0))
        for k, run in runs.items():
            for value in numbered.variants[k].outputs:
                after[value].append(run)
        memory = [(holds, numbered.sizes[value] / scale) for value, holds in held.items()]
        memory += [(run, numbered.variants[k].extra_bytes / scale) for k, run in runs.items()]
        self.model.addConstraint(pulp.LpAffineExpression(memory) <= self.budget_bytes / scale * (1 + _SAFETY))
        return after
