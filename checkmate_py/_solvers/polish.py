"""Neighbourhood search: the warm-started program over a plan and a sparse set of further steps."""

import random

from .ilp.candidates import around
from .ilp.program import Program
from .index import Plan
from .task import Clock, OutOfTime, Task

_FIRST_SIZE = 12
_LONGEST_SOLVE_S = 2.0
_SOLVES_WITHOUT_DEADLINE = 2


def polish(task: Task, plan: Plan, clock: Clock, seed: int) -> Plan:
    """A plan that fits and is no slower. Neighbourhoods grow while the back end can finish them."""
    index, rng, size, solves = task.index, random.Random(seed), float(_FIRST_SIZE), 0
    while clock.left_s() > 0 and size < 4 * len(plan) + _FIRST_SIZE:
        if clock.is_stopped and (solves := solves + 1) > _SOLVES_WITHOUT_DEADLINE:
            break
        try:
            program = Program(index, around(index, plan, round(size), rng), task.budget_bytes, clock)
        except OutOfTime:
            break
        answer = program.solve(clock.within(_LONGEST_SOLVE_S), task.settings.backend)
        if answer.plan is not None and index.time(answer.plan) < index.time(plan):
            plan = answer.plan
        size = size * 1.5 if answer.finished else max(size / 2, 2)
    return plan
