"""Foresees the largest batch from the problem of one batch. A size either grows with the batch, or not at all."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import sympy

from .._core.budget import Budget
from .._core.errors import BudgetTooSmall
from .._core.problem import Problem, Step, Variant
from .._core.simulator import simulate
from .._core.solution import Solution
from .._solvers import Settings, could_fit, leanest_steps, solve_with
from .._torch.allocator import Rounding

PRECISION = 0.02

_QUICK_S, _CAREFUL_S = 0.4, 1.5  # near the floor, a quick solve can miss a schedule that is twice as fast
_LEAST_PRIME = 5  # image sizes, widths and kernels are mostly products of twos and threes
_FEW = 0.25


def telling_batch(least: int, weight_counts: Collection[int]) -> int:
    """A prime that divides few weights' sizes. At that batch, a tensor's size tells whether it grows with the batch."""
    batch = sympy.nextprime(max(least, _LEAST_PRIME) - 1)
    while sum(count % batch == 0 for count in weight_counts if count) > _FEW * len(weight_counts):
        batch = sympy.nextprime(batch)
    return int(batch)


@dataclass(frozen=True)
class Scaling:
    """`fixed` has the sizes that a weight's gradient or a copy of it can have.

    An activation may have such a size by chance. `probed`, the values' sizes at another batch, gives it away.
    """

    rounding: Rounding
    fixed: Collection[int]
    probed: Mapping[str, int] = field(default_factory=dict)

    def scaled(self, problem: Problem, batch: int, other: int) -> Problem:
        """The times stay, as only their proportions count."""

        def grown(nbytes: int) -> int:
            slack = self.rounding.slack if nbytes > 2 * self.rounding.slack else 0
            return self.rounding.most(math.ceil((nbytes - slack) * other / batch))

        def grows(name: str) -> bool:
            nbytes = problem.values[name]
            could_be_fixed = nbytes in self.fixed and self.probed.get(name, nbytes) == nbytes
            return not could_be_fixed and (self.rounding.grain > 1 or nbytes % batch == 0)

        def with_workspace(variant: Variant) -> Variant:
            """A kernel that makes a weight's gradient may make it in another layout first."""
            sizes = (problem.values[name] for name in variant.outputs if not grows(name))
            steady = min(variant.workspace, standing + sum(sizes))
            return replace(variant, workspace=steady + grown(variant.workspace - steady))

        standing = min(variant.workspace for op in problem.ops for variant in op.variants)
        values = {name: grown(nbytes) if grows(name) else nbytes for name, nbytes in problem.values.items()}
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

        def finds(limit_s: float, start: tuple[Step, ...] = ()) -> bool:
            found = self._solved(problem, budget_bytes, limit_s, start)
            if found is None or (found.time > self.allowed_s and len(dict(found.steps)) < len(found.steps)):
                return False
            self.known = found.steps
            return True

        if budget_bytes <= 0 or not could_fit(problem, budget_bytes):
            return False
        if fits(self.known) or (not self._floor and finds(_QUICK_S)):
            return True
        self._floor = self._floor or leanest_steps(problem, self.settings)
        return fits(self._floor) and (finds(_QUICK_S, self._floor) or finds(_CAREFUL_S))

    def _solved(self, problem: Problem, budget_bytes: int, limit_s: float, start: tuple[Step, ...]) -> Solution | None:
        quick = replace(self.settings, time_limit=min(self.settings.time_limit, limit_s), floor_s=0, write_model=None)
        try:
            return solve_with(problem, Budget("bytes", budget_bytes), replace(quick, wants_bound=False), start)
        except BudgetTooSmall:
            return None
