"""The default solver: a direct plan, improved in rounds of annealing and of the warm-started program."""

import time
from functools import partial

from .bounds import least_peak, least_time
from .index import Plan
from .local_search import Search
from .polish import polish
from .seeds import best_seed
from .task import Clock, Outcome, Task, in_background, solver

CLOSED_GAP = 1e-4

_CHAINS = 2
_FIRST_MOVES_PER_OP = 200
_GROWTH = 3
_IDLE_ROUNDS = 3
_POLISH_SHARE = 0.15
_HOT, _COLD = 0.3, 0.003
# Where the search for the lowest peak ends this far above the budget, more rounds are not worth the wait.
_HOPELESS = 1.1


@solver("auto")
def auto(task: Task) -> Outcome:
    index, budget = task.index, task.budget_bytes
    if budget < least_peak(index):
        return Outcome(None)
    seed = best_seed(index, budget)
    if seed is None:
        seed = task.least_memory()
    if seed is None:
        return Outcome(None)
    bound = least_time(index, budget)
    plan = _improve(task, _best(task, [seed] if task.start is None else [seed, task.start]), bound)
    return Outcome(plan if task.fits(plan) else None, bound)


def _best(task: Task, plans: list[Plan]) -> Plan:
    return min(plans, key=lambda plan: task.index.rank(plan, task.budget_bytes))


def _improve(task: Task, plan: Plan, bound: float) -> Plan:
    """Each round is longer than the last. They end with the time, when the bound is met, or when they gain nothing."""
    index, budget = task.index, task.budget_bytes
    moves, round_s, idle, number = _FIRST_MOVES_PER_OP * len(index.of_op), 0.0, 0, 0
    while idle < _IDLE_ROUNDS and not (task.fits(plan) and index.time(plan) <= bound * (1 + CLOSED_GAP)):
        began, left_s = time.monotonic(), task.clock.left_s()
        is_last = left_s < round_s * _GROWTH * 2
        if left_s > 0:
            # The last round has moves to spare, and is paced by the clock.
            chain = partial(_round, task, plan, moves * (_GROWTH**2 if is_last else 1))
            chains = [in_background(partial(chain, (task.seed * 100 + number) * _CHAINS + i)) for i in range(_CHAINS)]
            better = _best(task, [plan, *(chain.result() for chain in chains)])
            (old_peak, old_time), (peak, new_time) = index.rank(plan, budget), index.rank(better, budget)
            idle = 0 if peak < old_peak or new_time < old_time * (1 - CLOSED_GAP) else idle + 1
            plan = better
        round_s, moves, number = time.monotonic() - began, moves * _GROWTH, number + 1
        if not task.fits(plan):
            lean = task.least_memory() or plan
            plan = _best(task, [plan, lean])
            if index.peak(plan) > _HOPELESS * budget:
                break
        if is_last or left_s <= 0:
            break
    return plan


def _round(task: Task, plan: Plan, moves: int, seed: int) -> Plan:
    began, annealing_s = time.monotonic(), max(task.clock.left_s() * (1 - _POLISH_SHARE), 1e-3)
    clock: Clock = task.clock.within(annealing_s)
    search = Search(task.index, plan, task.budget_bytes, seed)
    search.cool(moves, _HOT, _COLD, hurry=lambda: 1 - clock.left_s() / annealing_s)
    if not task.fits(search.best):
        return search.best
    polishing_s = (time.monotonic() - began) * _POLISH_SHARE / (1 - _POLISH_SHARE)
    return polish(task, search.best, task.clock.within(polishing_s), seed)
