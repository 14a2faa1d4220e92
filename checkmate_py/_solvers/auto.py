"""The default solver: the best direct plan, improved in rounds of annealing and of the warm-started MILP."""

import contextlib
import math
import time
from dataclasses import replace
from functools import partial

from .blocks import plan_by_blocks
from .bounds import least_peak, least_time
from .cut_bound import choose_cuts, cut_bound
from .floor import least_memory
from .hasten import hasten_results
from .local_search import Search
from .numbered import Plan
from .plans import fastest, keep_all, leanest, swap_variants
from .polish import polish
from .seeds import best_seed
from .staged import solve_if_small
from .task import SOLVERS, Outcome, OutOfTime, Task, in_background, solver

CLOSED_GAP = 1e-4

_HOT = (1.0, 3.0)  # one chain for each
_COLD = 0.005
_FIRST_MOVES_PER_OP, _LEAST_MOVES = 300, 10_000
_GROWTH = 3
_IDLE_ROUNDS = 3
_SEED_SHARE, _BOUND_SHARE, _POLISH_SHARE = 0.25, 0.15, 0.15  # of the time that is left
_MOST_CUTS, _MOST_CUT_OPS = 6, 6000  # each cut adds a copy of the graph to the bound's MILP
# Where the search for the lowest peak ends this far above the budget, more rounds are not worth the wait.
_HOPELESS = 1.1
# Without a time limit from the user: the gap that will do, and the least gain for which another round is run.
_GOOD_GAP, _GOOD_GAIN = 0.01, 0.003
_QUICK_MOVES_PER_OP, _QUICK_SEED_S, _QUICK_BOUND_S = 100, 0.3, 1.5


@solver("auto", least_memory)
def auto(task: Task) -> Outcome:
    if task.budget_bytes < least_peak(task.numbered):
        return Outcome(None)
    incumbent = _Incumbent(task)
    incumbent.offer(task.start, keep_all(task.numbered, fastest))
    if not incumbent.is_closed:
        incumbent.seed()
    if incumbent.plan is None:
        incumbent.offer(task.floor())
    if incumbent.plan is not None and not incumbent.is_closed:
        incumbent.improve() if task.settings.is_patient else incumbent.improve_quickly()
    if incumbent.plan and task.fits(incumbent.plan):
        incumbent.plan = hasten_results(task.numbered, incumbent.plan, task.budget_bytes)
    return Outcome(incumbent.plan, lower_bound=incumbent.bound)


class _Incumbent:
    """Always holds the best plan so far, and the best bound."""

    def __init__(self, task: Task) -> None:
        self.task, self.numbered = task, task.numbered
        self.plan: Plan | None = None
        self.bound = least_time(task.numbered, task.budget_bytes)

    def offer(self, *plans: Plan | None) -> None:
        self.plan = self.task.best([self.plan, *plans])
        self.task.report(self._rank()[1] if self.task.fits(self.plan) else math.inf, self.bound)

    @property
    def is_closed(self) -> bool:
        gap = CLOSED_GAP if self.task.settings.is_patient else _GOOD_GAP
        return self.task.fits(self.plan) and self.numbered.time(self.plan or []) <= self.bound * (1 + gap)

    def seed(self) -> None:
        """Each baseline's plan as it is, so that none is better, and with other variants."""
        self.offer(best_seed(self.numbered, self.task.budget_bytes, self.task.clock.share(_SEED_SHARE)))
        task = replace(self.task, clock=self.task.clock.share(_SEED_SHARE))
        makers = [plan_by_blocks, *(lambda t, run=s.run: run(t).plan for s in SOLVERS.values() if s.direct)]
        for make in makers:
            with contextlib.suppress(OutOfTime):
                task.check_plan(12)
                if plan := make(task):
                    self.offer(plan, *(swap_variants(self.numbered, plan, prefer) for prefer in (fastest, leanest)))
            if make is plan_by_blocks and not task.settings.is_patient:
                task = replace(task, clock=task.clock.within(_QUICK_SEED_S))

    def improve_quickly(self) -> None:
        task, moves = self.task, max(_QUICK_MOVES_PER_OP * len(self.numbered.of_op), _LEAST_MOVES)
        clock = task.clock.within(_QUICK_BOUND_S)
        cuts = choose_cuts(self.numbered, self.plan or [], 1, clock)
        bounding = in_background(partial(cut_bound, self.numbered, task.budget_bytes, cuts, clock))
        for number in range(100):
            before = self._rank()
            chains = [in_background(partial(self._chain, moves, number, chain)) for chain in range(1 + bool(number))]
            plans = [chain.result() for chain in chains]
            self.bound = max(self.bound, bounding.result())
            self.offer(*plans)
            after, moves = self._rank(), moves * _GROWTH
            if number and not task.fits(self.plan):
                self.offer(task.floor())
            has_stalled = number and all(
                new > old * (1 - _GOOD_GAIN) for new, old in zip(self._rank(), before, strict=True)
            )
            hopeless = (
                number and after[0] > _HOPELESS * task.budget_bytes and not task.fits(self.plan)
            ) or self.bound == math.inf
            if self.is_closed or has_stalled or hopeless or task.clock.left_s() <= 0:
                break
        if not self.is_closed and self.bound != math.inf:
            self.offer(solve_if_small(task))

    def improve(self) -> None:
        """Each round is longer than the last. They end with the time or work, at the bound, or when they stall."""
        task, ops = self.task, len(self.numbered.of_op)
        moves, round_s, idle = max(_FIRST_MOVES_PER_OP * ops, _LEAST_MOVES), 0.0, 0
        moves_left = (task.settings.work or 0) * ops
        for number in range(100):
            began, before = time.monotonic(), self._rank()
            if task.clock.is_stopped:
                is_last = moves_left < 2 * moves
                moves, moves_left = moves_left if is_last else moves, moves_left - moves
            else:
                is_last = task.clock.left_s() <= round_s * _GROWTH * 2
                moves *= _GROWTH**2 if is_last else 1  # moves to spare: the clock sets the pace
            if task.clock.left_s() > 0:
                chains = [in_background(partial(self._chain, moves, number, chain)) for chain in range(len(_HOT))]
                self.offer(*(chain.result() for chain in chains))
            round_s, moves = time.monotonic() - began, moves * _GROWTH
            after = self._rank()
            idle = 0 if after[0] < before[0] or after[1] < before[1] * (1 - CLOSED_GAP) else idle + 1
            if not task.fits(self.plan):
                self.offer(task.floor())
            if number == 0 and not self.is_closed:
                self._raise_bound()
            hopeless = self._rank()[0] > _HOPELESS * task.budget_bytes or self.bound == float("inf")
            if is_last or self.is_closed or hopeless or idle >= _IDLE_ROUNDS:
                break
        if not self.is_closed and self.bound != float("inf"):
            self.offer(solve_if_small(task))

    def _rank(self) -> tuple[int, float]:
        return self.numbered.rank(self.plan or [], self.task.budget_bytes)

    def _raise_bound(self) -> None:
        numbered, clock = self.numbered, self.task.clock.share(_BOUND_SHARE)

        def bound(count: int) -> float:
            return cut_bound(
                numbered, self.task.budget_bytes, choose_cuts(numbered, self.plan or [], count, clock), clock
            )

        counts = {1, max(min(_MOST_CUTS, _MOST_CUT_OPS // len(numbered.of_op) - 1), 1)}
        self.bound = max(self.bound, *(run.result() for run in [in_background(partial(bound, n)) for n in counts]))

    def _chain(self, moves: int, number: int, chain: int) -> Plan:
        task, began = self.task, time.monotonic()
        seed = (task.settings.seed * 100 + number) * len(_HOT) + chain
        search = Search(self.numbered, self.plan or [], task.budget_bytes, seed)
        search.cool(moves, _HOT[chain], _COLD, hurry=task.clock.share(1 - _POLISH_SHARE).progress())
        if not task.fits(search.best) or not task.settings.is_patient:
            return search.best
        polishing_s = (time.monotonic() - began) * _POLISH_SHARE / (1 - _POLISH_SHARE)
        return polish(task, search.best, task.clock.within(polishing_s), seed)
