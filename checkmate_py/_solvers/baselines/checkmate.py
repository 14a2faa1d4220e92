"""Checkmate (Jain et al. 2020): the R/S/F program with a stage for each op, and no choice of variant.

`checkmate-lp` rounds its relaxation, and `gist+checkmate` fixes Gist's encodings before it.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from ..ilp.milp import Milp
from ..numbered import NOTHING, NumberedProblem, Plan
from ..plans import Builder, plain_plan, swap_variants, without_unread
from ..staged import (
    Stage,
    candidates_at,
    in_stage_order,
    lowest_peak,
    make_stages,
    places_of,
    solve_stages,
    with_variants_of,
)
from ..task import Outcome, OutOfTime, Task, solver
from .gist import encoded_plan

Base = Callable[[NumberedProblem], Plan | None]

_THRESHOLDS = (0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95)
_REPAIRS = 8


def _space(task: Task, base: Plan) -> tuple[NumberedProblem, Plan, list[Stage]]:
    numbered, base = with_variants_of(task.numbered, base)
    return numbered, base, make_stages(numbered, [numbered.variants[k].op for k in base])


def _floor(make_base: Base, task: Task) -> Plan | None:
    base = make_base(task.numbered)
    return base and lowest_peak(task, *with_variants_of(task.numbered, base))


def _solve(make_base: Base, task: Task) -> Outcome:
    base = make_base(task.numbered)
    if not base:
        return Outcome(base)
    numbered, _, stages = _space(task, base)
    outcome = solve_stages(task, numbered, stages)
    best = task.best([outcome.plan, swap_variants(task.numbered, base)])
    return Outcome(best, outcome.exhausted, None, outcome.restricted_bound)


_plain_floor = partial(_floor, plain_plan)

solver("checkmate", _plain_floor)(partial(_solve, plain_plan))
solver("gist+checkmate", partial(_floor, encoded_plan))(partial(_solve, encoded_plan))


@solver("checkmate-lp", _plain_floor)
def checkmate_lp(task: Task) -> Outcome:
    """Rounding ignores the budget, so the relaxation is solved for a lower and lower one until a result fits."""
    base = plain_plan(task.numbered)
    if not base:
        return Outcome(base)
    numbered, narrow_base, stages = _space(task, base)
    places = places_of(stages)
    ends = [at for at, (_, op) in enumerate(places) if op == NOTHING]
    best, value, share = task.best([swap_variants(task.numbered, base)]), None, 1.0
    try:
        building = task.clock.stopped() if task.settings.write_model else task.clock
        milp = Milp(numbered, candidates_at(numbered, stages, places, {}), task.budget_bytes, building, relaxed=True)
    except OutOfTime:
        return Outcome(best)
    milp.write(task.settings.write_model)
    for _ in range(_REPAIRS):
        relaxation = milp.relax(task.clock, task.settings.backend, share)
        if relaxation is None:
            break
        value = relaxation if value is None else value
        stored = milp.stored()
        rounded = (_round(numbered, narrow_base, ends, stored, threshold) for threshold in _THRESHOLDS)
        best = task.best([best, *(plan and task.numbered.adopt(numbered, plan) for plan in rounded)])
        if task.fits(best):
            break
        share *= 0.92
    return Outcome(best, restricted_bound=value)


def _round(
    numbered: NumberedProblem, base: Plan, ends: list[int], stored: dict[int, list[tuple[int, float]]], least: float
) -> Plan | None:
    """Phase one keeps what the relaxation stores at least `least` of. Phase two computes what is then missing."""

    def is_stored(value: int, end: int) -> bool:
        at = bisect_left(stored[value], (end + 1,))
        return at > 0 and stored[value][at - 1][1] >= least

    builder = Builder(numbered)
    for k, end in zip(base, ends, strict=True):
        if not builder.run(k):
            return None
        builder.drop([value for value in builder.there if not is_stored(value, end)])
    plan = builder.finish()
    return plan and swap_variants(numbered, in_stage_order(numbered, without_unread(numbered, plan)))
