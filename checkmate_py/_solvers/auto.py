"""The default solver: the best direct plan, improved by annealing on one thread and integer programs on another."""

import contextlib
import copy
from dataclasses import replace
from functools import partial

from .blocks import plan_by_blocks
from .bounds import least_peak, least_time
from .floor import least_memory
from .hasten import hasten_results
from .incumbent import Incumbent
from .plans import fastest, keep_all, leanest, swap_variants
from .rounds import lengthen, restart
from .seeds import best_seed
from .staged import solve_if_small
from .task import SOLVERS, Outcome, OutOfTime, Task, in_background, solver
from .tighten import tighten, tighten_in_order

_SEED_SHARE = 0.25  # of the time
_SEED_PLANS = 12  # a baseline and its other variants take as long as building this many plans
_QUICK_SEED_S, _QUICK_PROGRAM_S = 0.3, 3.0  # for a user who has set no time limit
_IN_ORDER_GAP = 0.01  # further from the bound, the relaxation's plans are too far from fitting
_MOST_IDLE = 2


@solver("auto", least_memory)
def auto(task: Task, uses_programs: bool = True) -> Outcome:
    if task.budget_bytes < least_peak(task.numbered):
        return Outcome(None)
    incumbent = Incumbent(task, least_time(task.numbered, task.budget_bytes), uses_programs)
    incumbent.offer(task.start, keep_all(task.numbered, fastest))
    if task.settings.settles_for_eager and task.fits(eager := keep_all(task.numbered)):
        incumbent.offer(eager)
        return Outcome(incumbent.plan, lower_bound=incumbent.bound)
    if not incumbent.is_closed and (task.settings.is_patient or task.start is None):
        _seed(incumbent)
    if incumbent.plan is None:
        incumbent.offer(task.floor())
    if incumbent.plan is not None and not incumbent.is_closed:
        _improve(incumbent)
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


def _improve(incumbent: Incumbent) -> None:
    """Where work is counted the threads share nothing until they end, so that the result can be repeated."""
    task = incumbent.task
    other = copy.copy(incumbent) if task.clock.is_stopped else incumbent
    second = in_background(partial(_second_thread, other))
    _search(incumbent, 0)
    incumbent.is_given_up |= not task.settings.is_patient
    second.result()
    incumbent.offer(other.plan, bound=other.bound)


def _second_thread(incumbent: Incumbent) -> None:
    task = incumbent.task
    if incumbent.uses_programs:
        tighten(incumbent, task.clock if task.settings.is_patient else task.clock.within(_QUICK_PROGRAM_S))
        if task.settings.is_patient and incumbent.time < incumbent.bound * (1 + _IN_ORDER_GAP):
            tighten_in_order(incumbent, task.clock)
    _search(incumbent, 1)


def _search(incumbent: Incumbent, thread: int) -> None:
    """Given time, the first thread soon turns to short rounds, and the second stays with long ones for longer."""
    task = incumbent.task
    may_restart = task.settings.is_patient and not task.clock.is_stopped
    gives_up_soon = not task.settings.is_patient or (may_restart and not thread)
    lengthen(incumbent, thread, 1 if gives_up_soon else _MOST_IDLE)
    if may_restart:
        restart(incumbent, thread)
