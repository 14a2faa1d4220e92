"""The default solver: the best direct plan, improved by annealing on one thread and integer programs on another."""

import contextlib
import copy
import itertools
import time
from dataclasses import replace
from functools import partial

from .blocks import plan_by_blocks
from .bounds import least_peak, least_time
from .floor import least_memory
from .hasten import hasten_results
from .incumbent import CLOSED_GAP, Incumbent
from .local_search import Search
from .plans import fastest, keep_all, leanest, swap_variants
from .seeds import best_seed
from .staged import solve_if_small
from .task import SOLVERS, Outcome, OutOfTime, Task, in_background, solver
from .tighten import tighten, tighten_in_order

_HOT = (1.0, 3.0)  # one chain for each
_COLD = 0.005
_LEAST_MOVES = 10_000
_GROWTH = 3
_SEED_SHARE = 0.25  # of the time
_SEED_PLANS = 12  # a baseline and its other variants take as long as building this many plans
# Where the search for the lowest peak ends this far above the budget, more rounds are not worth the wait.
_HOPELESS = 1.1

# For a user who has set a time limit, and for one who has not: the first round's moves for each op, the least share of
# the time that a round must gain, and how many rounds in a row may fail to.
_PATIENT, _QUICK = (300, CLOSED_GAP, 3), (100, 0.003, 1)
_QUICK_SEED_S, _QUICK_PROGRAM_S = 0.3, 3.0
_NEAR_GAP = 0.03  # further from the bound, a first round without gain may just have been too short


@solver("auto", least_memory)
def auto(task: Task, uses_programs: bool = True) -> Outcome:
    if task.budget_bytes < least_peak(task.numbered):
        return Outcome(None)
    incumbent = Incumbent(task, least_time(task.numbered, task.budget_bytes))
    incumbent.offer(task.start, keep_all(task.numbered, fastest))
    if not task.settings.is_patient and task.fits(eager := keep_all(task.numbered)):
        incumbent.offer(eager)
        return Outcome(incumbent.plan, lower_bound=incumbent.bound)
    if not incumbent.is_closed and (task.settings.is_patient or task.start is None):
        _seed(incumbent)
    if incumbent.plan is None:
        incumbent.offer(task.floor())
    if incumbent.plan is not None and not incumbent.is_closed:
        _improve(incumbent, uses_programs)
        if uses_programs and not incumbent.is_closed:
            incumbent.offer(solve_if_small(task))
    plan = incumbent.plan
    if plan and task.fits(plan):
        plan = hasten_results(task.numbered, plan, task.budget_bytes)
    return Outcome(plan, lower_bound=incumbent.bound)


def _seed(incumbent: Incumbent) -> None:
    """Each baseline's plan as it is, so that none is better, and with other variants."""
    numbered = incumbent.task.numbered
    incumbent.offer(best_seed(numbered, incumbent.task.budget_bytes, incumbent.task.clock.share(_SEED_SHARE)))
    task = replace(incumbent.task, clock=incumbent.task.clock.share(_SEED_SHARE))
    makers = [plan_by_blocks, *(lambda t, run=s.run: run(t).plan for s in SOLVERS.values() if s.direct)]
    for make in makers:
        with contextlib.suppress(OutOfTime):
            task.check_plan(_SEED_PLANS)
            if plan := make(task):
                incumbent.offer(plan, *(swap_variants(numbered, plan, prefer) for prefer in (fastest, leanest)))
        if make is plan_by_blocks and not task.settings.is_patient:
            task = replace(task, clock=task.clock.within(_QUICK_SEED_S))


def _improve(incumbent: Incumbent, uses_programs: bool) -> None:
    """Where work is counted the threads share nothing until they end, so that the result can be repeated."""
    task = incumbent.task
    other = copy.copy(incumbent) if task.clock.is_stopped else incumbent
    second = in_background(partial(_second_thread, other, uses_programs))
    _anneal(incumbent, 0)
    incumbent.is_given_up |= not task.settings.is_patient
    second.result()
    incumbent.offer(other.plan, bound=other.bound)


def _second_thread(incumbent: Incumbent, uses_programs: bool) -> None:
    task = incumbent.task
    if uses_programs and task.settings.is_patient:
        tighten(incumbent, task.clock)
        tighten_in_order(incumbent, task.clock)
    elif uses_programs:
        tighten(incumbent, task.clock.within(_QUICK_PROGRAM_S))
    _anneal(incumbent, 1)


def _anneal(incumbent: Incumbent, chain: int) -> None:
    """Each round is longer than the last. They end with the time or work, at the bound, or when they stall."""
    task, ops = incumbent.task, len(incumbent.task.numbered.of_op)
    moves_per_op, least_gain, most_idle = _PATIENT if task.settings.is_patient else _QUICK
    moves, moves_left = max(moves_per_op * ops, _LEAST_MOVES), (task.settings.work or 0) * ops
    round_s, idle = 0.0, 0
    for number in itertools.count():
        if incumbent.is_done or task.clock.left_s() <= 0:
            return
        began, before = time.monotonic(), incumbent.rank
        if task.clock.is_stopped:
            is_last = moves_left < 2 * moves
            moves, moves_left = moves_left if is_last else moves, moves_left - moves
        else:
            is_last = task.clock.left_s() <= round_s * _GROWTH * 2
            moves *= _GROWTH**2 if is_last else 1  # moves to spare: the clock sets the pace
        _cool(incumbent, moves, _HOT[chain], (task.settings.seed * 100 + number) * len(_HOT) + chain)
        round_s, moves = time.monotonic() - began, moves * _GROWTH
        if not number and not task.settings.is_patient and incumbent.time > incumbent.bound * (1 + _NEAR_GAP):
            continue
        has_gained = any(new < old * (1 - least_gain) for new, old in zip(incumbent.rank, before, strict=True))
        idle = 0 if has_gained else idle + 1
        if not chain and incumbent.rank[0] > task.budget_bytes:
            incumbent.offer(task.floor())
            incumbent.is_given_up = incumbent.rank[0] > _HOPELESS * task.budget_bytes
        if is_last or idle >= most_idle:
            return


def _cool(incumbent: Incumbent, moves: int, hot: float, seed: int) -> None:
    task, progress = incumbent.task, incumbent.task.clock.progress()
    search = Search(task.numbered, incumbent.plan or [], task.budget_bytes, seed)
    search.cool(moves, hot, _COLD, hurry=lambda: 1 if incumbent.is_done else progress())
    incumbent.offer(search.best)
