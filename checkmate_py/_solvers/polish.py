"""Neighbourhood search: the warm-started MILP over a plan and a sparse set of further steps."""

import random

from .ilp.candidates import around
from .ilp.milp import Milp
from .numbered import Plan
from .task import Clock, OutOfTime, Task

_FIRST_SIZE = 12
_LONGEST_SOLVE_S = 2.0
_SOLVES_WITHOUT_DEADLINE = 2


def polish(task: Task, plan: Plan, clock: Clock, seed: int) -> Plan:
    """A plan that fits and is no slower. Neighbourhoods grow while the back end can finish them."""
    numbered, rng, size, solves = task.numbered, random.Random(seed), float(_FIRST_SIZE), 0
    while clock.left_s() > 0 and size < 4 * len(plan) + _FIRST_SIZE:
        if clock.is_stopped and (solves := solves + 1) > _SOLVES_WITHOUT_DEADLINE:
            break
        try:
            milp = Milp(numbered, around(numbered, plan, round(size), rng), task.budget_bytes, clock)
        except OutOfTime:
            break
        answer = milp.solve(clock.within(_LONGEST_SOLVE_S), task.settings.backend)
        if answer.plan is not None and numbered.time(answer.plan) < numbered.time(plan):
            plan = answer.plan
        size = size * 1.5 if answer.finished else max(size / 2, 2)
    return plan
