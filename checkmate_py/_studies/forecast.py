"""Foresees the largest batch from the problem of one batch. A size either grows with the batch, or not at all."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from .._core.budget import Budget
from .._core.errors import BudgetTooSmall
from .._core.problem import Problem, Step, Variant
from .._core.simulator import simulate
from .._core.solution import Solution
from .._solvers import Settings, could_fit, leanest_steps, solve_with
from .._torch.allocator import Rounding

PRECISION = 0.02

_QUICK_S = 0.4


@dataclass(frozen=True)
class Scaling:
    """`fixed` has the sizes that a weight's gradient or a copy of it can have."""

    rounding: Rounding
    fixed: Collection[int]

    def scaled(self, problem: Problem, batch: int, other: int) -> Problem:
        """The times stay, as only their proportions count."""

        def grown(nbytes: int) -> int:
            slack = self.rounding.slack if nbytes > 2 * self.rounding.slack else 0
            return self.rounding.most(math.ceil((nbytes - slack) * other / batch))

        def grows(nbytes: int) -> bool:
            return nbytes not in self.fixed and (self.rounding.grain > 1 or nbytes % batch == 0)

        def with_workspace(variant: Variant) -> Variant:
            """A kernel that makes a weight's gradient may make it in another layout first."""
            sizes = (problem.values[value] for value in variant.outputs)
            steady = min(variant.workspace, standing + sum(nbytes for nbytes in sizes if not grows(nbytes)))
            return replace(variant, workspace=steady + grown(variant.workspace - steady))

        standing = min(variant.workspace for op in problem.ops for variant in op.variants)
        values = {name: grown(nbytes) if grows(nbytes) else nbytes for name, nbytes in problem.values.items()}
        ops = tuple(replace(op, variants=tuple(map(with_workspace, op.variants))) for op in problem.ops)
        return replace(problem, values=values, ops=ops)


@dataclass
class Forecast:
    """`budget_for` gives a batch's budget. Steps that recompute must take no longer than `allowed_s`."""

    problem: Problem
    batch: int
    scaling: Scaling
    budget_for: Callable[[int], int]
    allowed_s: float
    settings: Settings
    known: tuple[Step, ...] = ()  # steps that are quick enough
    _floor: tuple[Step, ...] = ()

    def largest(self, low: int, high: float) -> int:
        """Below `high`. It is `low` if none is foreseen to fit that is clearly larger."""
        trial = math.floor(low * (1 + PRECISION)) + 1 if low else 2 * self.batch
        while high - low > 1 and high > low * (1 + PRECISION):
            trial = trial if low < trial < high else 2 * low if high == math.inf else int(low + high) // 2
            if self._fits(trial):
                low = trial
            elif trial == math.floor(low * (1 + PRECISION)) + 1:
                break
            else:
                high = trial
        return low

    def _fits(self, batch: int) -> bool:
        problem, budget_bytes = self.scaling.scaled(self.problem, self.batch, batch), self.budget_for(batch)

        def fits(steps: Sequence[Step]) -> bool:
            return bool(steps) and simulate(problem, steps).peak_bytes <= budget_bytes * (1 - self.settings.margin)

        if budget_bytes <= 0 or not could_fit(problem, budget_bytes):
            return False
        if fits(self.known):
            return True
        found = None if self._floor else self._solved(problem, budget_bytes)
        if found is None:
            self._floor = self._floor or leanest_steps(problem, self.settings)
            found = self._solved(problem, budget_bytes) if fits(self._floor) else None
        if found is None or (found.time > self.allowed_s and len(dict(found.steps)) < len(found.steps)):
            return False
        self.known = found.steps
        return True

    def _solved(self, problem: Problem, budget_bytes: int) -> Solution | None:
        limit_s = min(self.settings.time_limit, _QUICK_S)
        quick = replace(self.settings, time_limit=limit_s, floor_s=0, write_model=None)
        try:
            return solve_with(problem, Budget("bytes", budget_bytes), quick, self._floor)
        except BudgetTooSmall:
            return None
