"""The search for the lowest peak, behind `auto`'s budget "min" and its `BudgetTooSmall.smallest`.

It does a fixed amount of seeded work, whatever the time limit, and counts steps instead of measured times. So
the same graph gives the same floor in every process, and a budget that one refusal names works in the next call.
"""

from dataclasses import replace
from functools import partial

from .bounds import least_peak
from .local_search import Search
from .numbered import Plan
from .seeds import best_seed
from .staged import solve_if_small
from .task import SOLVERS, Task, in_background

_STAGES = 24
_MOVES_PER_OP = 1500
_LEAST_MOVES, _MOST_MOVES = 60_000, 1_500_000


def least_memory(task: Task) -> Plan | None:
    """No other solver's floor is lower. None if no valid plan was found at all."""
    numbered = task.numbered
    seed = best_seed(numbered, 0)
    if seed is None:
        ample = sum(numbered.sizes) + max(variant.workspace for variant in numbered.variants)
        seed = solve_if_small(replace(task, budget_bytes=ample))
    if not seed:
        return seed
    first = in_background(partial(_descend, task, seed, 0))
    others = task.best([seed, *(entry.floor(task) for entry in SOLVERS.values() if entry.floor is not least_memory)])
    return task.best([_descend(task, others or seed, 1), first.result()])


def _descend(task: Task, seed: Plan, chain: int) -> Plan:
    numbered, floor = task.numbered, least_peak(task.numbered)
    moves = min(max(_MOVES_PER_OP * len(numbered.of_op), _LEAST_MOVES), _MOST_MOVES) // _STAGES
    search = Search(numbered, seed, numbered.peak(seed), chain)
    for stage in range(_STAGES):
        task.clock.check()
        if search.best_peak <= floor:
            break
        search.aim_at(max(floor, int(search.best_peak * (0.85, 0.95, 0.99)[stage % 3])))
        search.cool(moves, hot=1.0, cold=0.1, hurry=lambda: 0)
    return search.best
