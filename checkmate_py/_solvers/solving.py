"""Runs a solver within its time limit, and has the simulator check what comes back."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import TypeVar

from .._core.budget import Budget
from .._core.errors import CheckmateError
from .._core.problem import Problem, Step
from .._core.progress import phase
from .._core.shortfall import Shortfall, describe_peak, result_bytes
from .._core.simulator import simulate
from .._core.solution import FEASIBLE, INFEASIBLE, NOT_FOUND, OPTIMAL, RESTRICTED, Solution
from .bounds import least_peak, least_time
from .cut_bound import cut_bound
from .families import switch_off
from .incumbent import CLOSED_GAP
from .numbered import NumberedProblem, Plan
from .plans import keep_all
from .refusal import Unsolved
from .settings import Settings
from .task import SOLVERS, Clock, Outcome, OutOfTime, Task, in_background
from .time_limit import spending
from .watch import Watch

T = TypeVar("T")

INTEGER_PROGRAMS = ("checkmate", "checkmate-lp", "gist+checkmate", "monet")

_POLL_S = 0.1
_UNWIND_S = 0.5
_BOUND_S, _BOUND_PLANS = 2.0, 8  # the most for the bound, and the least, in the time to build a plan
_SHARING = 2  # the bound takes this many times as long beside a search
_MOST_OVERTIME_S = 0.5
_GRACE_S = 0.25  # what a direct solver and the bound get even after the limit


def eager_plan(numbered: NumberedProblem) -> Plan:
    plan = keep_all(numbered)
    if plan is None:
        raise CheckmateError("The ops cannot run in their given order, so there is no eager peak. Give bytes.")
    return plan


def in_bytes(asked: Budget, numbered: NumberedProblem) -> int | None:
    """None for the least that the solver can find."""
    is_share = asked.kind == "share"
    return asked.in_bytes((numbered.problem.eager_peak_bytes or numbered.peak(eager_plan(numbered))) if is_share else 0)


def run(problem: Problem, settings: Settings, work: Callable[["Solving"], T]) -> T:
    """The work has its own thread, so that this one hears Ctrl-C while compiled code runs."""
    with spending(settings) as limit:
        allowed_s = min(settings.time_limit, limit.left_s)
        with phase("Solving", 0 if settings.work else allowed_s, "" if settings.work else "s") as shown:
            watch = Watch(problem, settings, limit, shown)
            running = in_background(lambda: work(Solving(problem, settings, watch)))
            try:
                while not wait([running], _POLL_S).done:
                    pass
            finally:
                watch.clock.cancelled.set()
                wait([running], _UNWIND_S)
    return running.result()


class Solving:
    """The solver works on `numbered`, which lacks what is switched off. Bounds and statuses are about `whole`."""

    def __init__(self, problem: Problem, settings: Settings, watch: Watch) -> None:
        self.settings, self.watch, self.clock = settings, watch, watch.clock
        self.whole = NumberedProblem(problem)
        self.numbered = NumberedProblem(switch_off(problem, settings.without)) if settings.without else self.whole
        self._floor: list[Plan | None] = []

    def floor(self) -> Plan | None:
        if not self._floor:
            self.watch.shown.note("looking for the smallest budget")
            unit = NumberedProblem(self.numbered.problem, count_steps=True)
            settings = replace(self.settings, seed=0, write_model=None)
            task = Task(unit, 0, self.clock.stopped(settings.floor_s), settings)
            self._floor.append(SOLVERS[settings.solver].floor(task))
        return self._floor[0]

    def least_budget(self) -> int:
        return self.settings.budget_for(self.numbered.peak(self.lean()))

    def lean(self) -> Plan:
        if (plan := self.floor()) is None:
            raise CheckmateError(
                f"The solver {self.settings.solver} found no valid schedule at any budget. Look for a value that is "
                "overwritten, or not made, by an op that may run only once, and that is needed later."
            )
        return plan

    def solve(self, asked: Budget, known: Sequence[Step]) -> Solution:
        budget, name = in_bytes(asked, self.whole), self.settings.solver
        start = self.lean() if budget is None else self.numbered.plan(known) or None
        budget = self.least_budget() if budget is None else budget
        task = replace(self._task(budget), floor=self.floor, start=start)
        if task.fits(start):
            task.report(self.numbered.time(start or []), 0)
        is_early = name == "auto" and self.settings.wants_bound  # it leaves no time at the end
        early = in_background(partial(self._cut_bound, budget, self._early_clock(), _SHARING)) if is_early else None
        outcome, was_cut_short = self._outcome(task)
        plan = task.best([outcome.plan, start])
        is_fallback = not task.fits(plan) and name != "auto" and (was_cut_short or name in INTEGER_PROGRAMS)
        if not task.fits(plan):
            plan = self.lean()
        assert plan is not None
        bound = self._bound(task, budget, outcome, plan, early)
        if not task.fits(plan):
            shortfall = self.shortfall(plan, budget, INFEASIBLE if bound == math.inf else NOT_FOUND, outcome.exhausted)
            raise Unsolved(replace(shortfall, ran_out_of_time=was_cut_short and bound < math.inf and name != "auto"))
        solution = self._solution(task, budget, outcome, plan, bound)
        return replace(solution, ran_out_of_time=was_cut_short and solution.status == FEASIBLE, is_fallback=is_fallback)

    def judge(self, steps: Sequence[Step], budget_bytes: int) -> Solution:
        """Gives a bound and a status to valid steps that fit, and that were found elsewhere."""
        task, plan = self._task(budget_bytes), self.numbered.plan(steps)
        task.report(self.numbered.time(plan), 0)
        return self._solution(
            task, budget_bytes, Outcome(plan), plan, self._bound(task, budget_bytes, Outcome(plan), plan)
        )

    def _task(self, budget_bytes: int) -> Task:
        usable_bytes = self.settings.usable_bytes(budget_bytes)
        return Task(self.numbered, usable_bytes, self.clock, self.settings, report=self.watch.report)

    def _solution(self, task: Task, budget_bytes: int, outcome: Outcome, plan: Plan, bound: float) -> Solution:
        steps, problem = self.numbered.steps(plan), self.whole.problem
        replay = simulate(problem, steps)
        if replay.peak_bytes > task.budget_bytes:
            raise AssertionError(f"The steps need {replay.peak_bytes} bytes, over the budget of {task.budget_bytes}.")
        if bound > replay.time * (1 + 1e-9):
            raise AssertionError(f"The lower bound {bound} is above a valid schedule's time, {replay.time}.")
        bound = min(bound, replay.time)
        exhausted = outcome.exhausted and task.fits(outcome.plan)
        status = OPTIMAL if replay.time <= bound * (1 + CLOSED_GAP) else RESTRICTED if exhausted else FEASIBLE
        restricted = None if outcome.restricted_bound is None else min(outcome.restricted_bound, replay.time)
        task.report(replay.time, bound)
        figures = budget_bytes, replay.peak_bytes, replay.time
        return Solution(steps, *figures, status, bound, self.settings.solver, restricted, problem=problem)

    def _outcome(self, task: Task) -> tuple[Outcome, bool]:
        """And whether more time could have changed it."""
        solver = SOLVERS[self.settings.solver]
        if solver.direct:
            if task.budget_bytes < least_peak(self.whole):
                return Outcome(None), False
            task = replace(task, clock=task.clock.at_least(_GRACE_S))
        elif self.settings.solver in INTEGER_PROGRAMS:  # its floor is quick to find
            self.watch.is_floor_due = False
        try:
            outcome = solver.run(task)
        except OutOfTime:
            return Outcome(None), True
        is_over = task.clock.has_refused.is_set() or (not solver.direct and task.clock.left_s() <= 0)
        return outcome, is_over and not outcome.exhausted

    def _bound(
        self, task: Task, budget_bytes: int, outcome: Outcome, plan: Plan, early: "Future[float] | None" = None
    ) -> float:
        whole = self.whole
        if budget_bytes < least_peak(whole):
            return math.inf
        own = outcome.lower_bound if task.numbered is whole and task.budget_bytes == budget_bytes else None
        bound = least_time(whole, budget_bytes) if own is None else own
        if task.fits(plan) and task.numbered.time(plan) <= bound * (1 + CLOSED_GAP):
            return bound
        if early is not None:
            return max(bound, early.result())
        if own is not None:
            return own
        clock = self.clock.at_least(min(_GRACE_S, self.settings.time_limit)).within(_BOUND_S)
        return max(bound, self._cut_bound(budget_bytes, clock))

    def _early_clock(self) -> Clock:
        """For as much work as the bound of a solver that ends at once could do."""
        clock = Clock(self.clock.deadline, self.clock.cancelled).at_least(min(_GRACE_S, self.settings.time_limit))
        left_s = clock.left_s()
        return clock.at_least(left_s + min((_SHARING - 1) * left_s, _MOST_OVERTIME_S)).within(_SHARING * _BOUND_S)

    def _cut_bound(self, budget_bytes: int, clock: Clock, slowdown: int = 1) -> float:
        has_time = Task(self.whole, budget_bytes, clock).allows_plan(slowdown * _BOUND_PLANS)
        return cut_bound(self.whole, budget_bytes, clock) if has_time else 0.0

    def shortfall(self, lean: Plan, budget_bytes: int, status: str, exhausted: bool = False) -> Shortfall:
        problem, steps = self.numbered.problem, self.numbered.steps(lean)
        peak_bytes = self.numbered.peak(lean)
        lacking = "has no schedule" if exhausted else "found no schedule"
        verdict = "No schedule can fit" if status == INFEASIBLE else f"The solver {self.settings.solver} {lacking}"
        figures = budget_bytes, self.settings.budget_for(peak_bytes), peak_bytes
        return Shortfall(verdict, status, *figures, describe_peak(problem, steps), *result_bytes(problem))
