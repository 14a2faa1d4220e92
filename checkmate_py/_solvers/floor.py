"""The search for the lowest peak, behind the budget "min" and `BudgetTooSmall.smallest`.

It does a fixed amount of seeded work, whatever the time limit, and counts steps instead of measured times. So
the same graph gives the same floor in every process, and a budget that one refusal names works in the next call.
"""

from functools import partial

from .._problem import Problem
from .bounds import least_peak
from .ilp.candidates import MOST_OPS_FOR_STAGES, stages
from .ilp.program import Program
from .index import Index, Plan
from .local_search import Search
from .seeds import best_seed
from .task import Clock, in_background

_STAGES = 24
_MOVES_PER_OP = 1500
_LEAST_MOVES, _MOST_MOVES = 120_000, 1_500_000
_PROGRAM_TIME_S = 10


def least_memory(problem: Problem, clock: Clock) -> Plan | None:
    """None if no valid plan was found at all."""
    index = Index(problem, count_steps=True)
    seed = best_seed(index, 0)
    if seed is None and len(index.of_op) <= MOST_OPS_FOR_STAGES:
        ample = sum(index.sizes) + max(choice.workspace for choice in index.choices)
        unhurried = Clock(float("inf"), clock.cancelled).within(_PROGRAM_TIME_S)
        seed = Program(index, stages(index), ample).solve(unhurried).plan
    if not seed:
        return seed
    chains = [in_background(partial(_descend, index, seed, chain, clock)) for chain in range(2)]
    return min((chain.result() for chain in chains), key=lambda plan: index.rank(plan, 0))


def _descend(index: Index, seed: Plan, chain: int, clock: Clock) -> Plan:
    floor = least_peak(index)
    moves = min(max(_MOVES_PER_OP * len(index.of_op), _LEAST_MOVES), _MOST_MOVES) // _STAGES
    search = Search(index, seed, index.peak(seed), chain)
    for stage in range(_STAGES):
        clock.left_s()
        if search.best_peak <= floor:
            break
        search.aim_at(max(floor, int(search.best_peak * (0.85, 0.95, 0.99)[stage % 3])))
        search.cool(moves, hot=1.0, cold=0.1, hurry=lambda: 0)
    return search.best
