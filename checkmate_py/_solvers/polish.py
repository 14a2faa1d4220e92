"""Neighbourhood search: the warm-started program over a plan and a sparse set of further steps."""

import random

from .ilp.candidates import around
from .ilp.program import Program
from .index import Plan
from .task import Clock, Task

_FIRST_SIZE = 12
_LONGEST_SOLVE_S = 2.0


def polish(task: Task, plan: Plan, clock: Clock, seed: int) -> Plan:
    """A plan that fits and is no slower. Neighbourhoods grow while HiGHS can finish them."""
    index, rng, size = task.index, random.Random(seed), float(_FIRST_SIZE)
    while clock.left_s() > 0 and size < 4 * len(plan) + _FIRST_SIZE:
        program = Program(index, around(index, plan, round(size), rng), task.budget_bytes)
        answer = program.solve(clock.within(_LONGEST_SOLVE_S))
        if answer.plan is not None and index.time(answer.plan) < index.time(plan):
            plan = answer.plan
        size = size * 1.5 if answer.finished else max(size / 2, 2)
    return plan
