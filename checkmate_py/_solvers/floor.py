"""The search for the lowest peak, behind `auto`'s budget "min" and its `BudgetTooSmall.smallest`.

It never looks at the time: it does seeded work until its ration is used, and counts steps instead of measured times.
So the same graph and ration give the same floor in every process, and a larger ration gives one that is no higher.
That is why a budget that one refusal names works in the next call.
"""

import contextlib
from dataclasses import replace
from functools import partial

from .bounds import least_peak
from .clock import MOVE_S, OutOfTime
from .local_search import Search, setup_s
from .numbered import Plan
from .seeds import best_seed
from .staged import solve_if_small
from .task import SOLVERS, Task, in_background

_STAGES = 24
_MOVES_PER_OP = 1500
_LEAST_MOVES, _MOST_MOVES = 60_000, 1_500_000
_FIRST_PLANS = 6  # what a floor builds before it looks at its ration takes as long as so many plans
_SLOW = ("dtr",)  # its work grows faster than the graph, so it must not use up the others' ration


def least_memory(task: Task) -> Plan | None:
    """With ration enough, no other solver's floor is lower. None if no valid plan was found at all."""
    numbered = task.numbered
    seed = best_seed(numbered, 0, task.clock)
    if seed is None:
        ample = sum(numbered.sizes) + max(variant.workspace for variant in numbered.variants)
        seed = solve_if_small(replace(task, budget_bytes=ample, clock=task.clock.stopped()))
    if not seed:
        return seed
    first = in_background(partial(_descend, replace(task, clock=task.clock.forked()), seed, 0))
    return task.best([_descend(task, _lowest_of_others(task, seed), 1), first.result()])


def _lowest_of_others(task: Task, best: Plan) -> Plan:
    others = sorted(SOLVERS, key=lambda name: (name in _SLOW, not SOLVERS[name].direct))
    with contextlib.suppress(OutOfTime):
        for floor in dict.fromkeys(SOLVERS[name].floor for name in others):
            if floor is not least_memory:
                task.check_plan(_FIRST_PLANS)
                best = task.best([best, floor(task)]) or best
    return best


def _descend(task: Task, seed: Plan, chain: int) -> Plan:
    numbered = task.numbered
    moves = min(max(_MOVES_PER_OP * len(numbered.of_op), _LEAST_MOVES), _MOST_MOVES) // _STAGES
    if not task.clock.allows(setup_s(numbered) + moves * MOVE_S):
        return seed
    search, floor = Search(numbered, seed, numbered.peak(seed), chain), least_peak(numbered)
    for stage in range(_STAGES):
        if search.best_peak <= floor or (stage and not task.clock.allows(moves * MOVE_S)):
            break
        search.aim_at(max(floor, int(search.best_peak * (0.85, 0.95, 0.99)[stage % 3])))
        search.cool(moves, hot=1.0, cold=0.1, hurry=lambda: 0)
    return search.best
