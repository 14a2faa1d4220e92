"""Runs a solver within its time limit, and has the simulator check what comes back."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import replace
from typing import Any, TypeVar

from .._core.budget import Budget, parse_budget
from .._core.errors import CheckmateError, brief
from .._core.problem import Problem, Step
from .._core.progress import phase
from .._core.shortfall import Shortfall, describe_peak, result_bytes
from .._core.simulator import Replay, simulate
from .._core.solution import FEASIBLE, INFEASIBLE, NOT_FOUND, OPTIMAL, RESTRICTED, Solution
from .bounds import least_peak, least_time
from .cut_bound import cut_bound
from .families import switch_off
from .ilp.backends import check_backend
from .incumbent import CLOSED_GAP
from .numbered import NumberedProblem, Plan
from .plans import keep_all
from .refusal import Unsolved, unrestricted
from .settings import Settings, read_settings
from .task import SOLVERS, Outcome, OutOfTime, Task, in_background
from .time_limit import one_time_limit, spending
from .watch import Watch

T = TypeVar("T")

_POLL_S = 0.1
_UNWIND_S = 0.5
_BOUND_S, _BOUND_PLANS = 2.0, 8  # the most for the bound, and the least, in the time to build a plan
_GRACE_S = 0.25  # what a direct solver and the bound get even after the limit
_INTEGER_PROGRAMS = ("checkmate", "checkmate-lp", "gist+checkmate", "monet")


def solve(problem: Problem, budget: int | float | str, **options: Any) -> Solution:
    """The fastest schedule that is found for `problem` within `budget`.

    The options are solver, time_limit, seed, work, margin, without, backend, write_model, mem_slots and
    common_nodes. docs/solvers.md describes them.
    """
    if not isinstance(problem, Problem):
        raise CheckmateError(f"Expected a Problem, found {brief(problem)}. Read a file with checkmate_py.load_problem.")
    asked, settings = parse_budget(budget), check_settings(options)
    with one_time_limit(settings):
        try:
            return solve_with(problem, asked, settings)
        except Unsolved as error:
            shortfall = replace(error.shortfall, is_given_in_bytes=asked.kind == "bytes")
        freer, changes = unrestricted(settings)
        if changes and shortfall.status != INFEASIBLE:
            least = _run(problem, freer, _Solving.least_budget)
            shortfall = replace(shortfall, otherwise=(" and ".join(changes), least))
    raise shortfall.refusal()


def check_settings(options: dict[str, Any]) -> Settings:
    settings = read_settings(options)
    if settings.solver not in SOLVERS:
        raise CheckmateError(f"There is no solver {brief(settings.solver)}. Choose from: {', '.join(SOLVERS)}.")
    if settings.write_model and settings.solver not in _INTEGER_PROGRAMS:
        raise CheckmateError(
            f"The solver {settings.solver} has no one program to write. These do: {', '.join(_INTEGER_PROGRAMS)}."
        )
    check_backend(settings.backend)
    return settings


def solve_with(problem: Problem, budget: Budget, settings: Settings, start: Sequence[Step] = ()) -> Solution:
    """`start` is a schedule that is known to fit."""
    return _run(problem, settings, lambda solving: solving.solve(budget, start))


def leanest_steps(problem: Problem, settings: Settings) -> tuple[Step, ...]:
    """The solver's floor: its steps with the lowest peak, which are the same in every run."""
    return _run(problem, settings, lambda solving: solving.numbered.steps(solving.lean()))


def could_fit(problem: Problem, budget_bytes: int) -> bool:
    """False if some op does not fit even on its own."""
    return least_peak(NumberedProblem(problem)) <= budget_bytes


def eager_cost(problem: Problem) -> Replay:
    """The cost of the given order with everything kept, and each op's first variant that can run."""
    numbered = NumberedProblem(problem)
    return simulate(problem, numbered.steps(_eager_plan(numbered)))


def _eager_plan(numbered: NumberedProblem) -> Plan:
    plan = keep_all(numbered)
    if plan is None:
        raise CheckmateError("The ops cannot run in their given order, so there is no eager peak. Give bytes.")
    return plan


def eager_peak_bytes(problem: Problem) -> int:
    """What a share is a share of."""
    return problem.eager_peak_bytes or eager_cost(problem).peak_bytes


def _run(problem: Problem, settings: Settings, work: Callable[["_Solving"], T]) -> T:
    """The work has its own thread, so that this one hears Ctrl-C while compiled code runs."""
    with spending(settings) as limit:
        allowed_s = min(settings.time_limit, limit.left_s)
        with phase("Solving", 0 if settings.work else allowed_s, "" if settings.work else "s") as shown:
            watch = Watch(problem, settings, limit, shown)
            running = in_background(lambda: work(_Solving(problem, settings, watch)))
            try:
                while not wait([running], _POLL_S).done:
                    pass
            finally:
                watch.clock.cancelled.set()
                wait([running], _UNWIND_S)
    return running.result()


class _Solving:
    """The solver works on `numbered`, which lacks what is switched off. Bounds and statuses are about `whole`."""

    def __init__(self, problem: Problem, settings: Settings, watch: Watch) -> None:
        self.settings, self.watch, self.clock, self.solver = settings, watch, watch.clock, SOLVERS[settings.solver]
        self.whole = NumberedProblem(problem)
        self.numbered = NumberedProblem(switch_off(problem, settings.without)) if settings.without else self.whole
        self._floor: list[Plan | None] = []

    def floor(self) -> Plan | None:
        if not self._floor:
            self.watch.shown.note("looking for the smallest budget")
            unit = NumberedProblem(self.numbered.problem, count_steps=True)
            settings = replace(self.settings, seed=0, write_model=None)
            self._floor.append(self.solver.floor(Task(unit, 0, self.clock.stopped(settings.floor_s), settings)))
        return self._floor[0]

    def least_budget(self) -> int:
        return self._budget_for(self.numbered.peak(self.lean()))

    def lean(self) -> Plan:
        if (plan := self.floor()) is None:
            raise CheckmateError(
                f"The solver {self.settings.solver} found no valid schedule at any budget. Look for a value that is "
                "overwritten, or not made, by an op that may run only once, and that is needed later."
            )
        return plan

    def _usable(self, budget_bytes: int) -> int:
        return budget_bytes - math.ceil(budget_bytes * self.settings.margin)

    def _budget_for(self, peak_bytes: int) -> int:
        budget = max(int(peak_bytes / (1 - self.settings.margin)), 1)
        while self._usable(budget) < peak_bytes:
            budget += max(budget >> 50, 1)
        return budget

    def solve(self, asked: Budget, known: Sequence[Step]) -> Solution:
        whole, is_share = self.whole, asked.kind == "share"
        budget = asked.in_bytes((whole.problem.eager_peak_bytes or whole.peak(_eager_plan(whole))) if is_share else 0)
        start = self.lean() if budget is None else self.numbered.plan(known) or None
        budget = self.least_budget() if budget is None else budget
        task = Task(
            self.numbered, self._usable(budget), self.clock, self.settings, self.floor, start, self.watch.report
        )
        if task.fits(start):
            task.report(self.numbered.time(start or []), 0)
        outcome, was_cut_short = self._outcome(task)
        plan = task.best([outcome.plan, start])
        if not task.fits(plan):
            plan = self.lean()
        assert plan is not None
        bound = self._bound(task, budget, outcome, plan)
        if not task.fits(plan):
            shortfall = self._shortfall(plan, budget, INFEASIBLE if bound == math.inf else NOT_FOUND, outcome.exhausted)
            raise Unsolved(replace(shortfall, ran_out_of_time=was_cut_short and bound < math.inf))

        steps = self.numbered.steps(plan)
        replay = simulate(self.whole.problem, steps)
        if replay.peak_bytes > task.budget_bytes:
            raise AssertionError(f"The steps need {replay.peak_bytes} bytes, over the budget of {task.budget_bytes}.")
        if bound > replay.time * (1 + 1e-9):
            raise AssertionError(f"The lower bound {bound} is above a valid schedule's time, {replay.time}.")
        bound = min(bound, replay.time)
        exhausted = outcome.exhausted and task.fits(outcome.plan)
        status = OPTIMAL if replay.time <= bound * (1 + CLOSED_GAP) else RESTRICTED if exhausted else FEASIBLE
        restricted = None if outcome.restricted_bound is None else min(outcome.restricted_bound, replay.time)
        task.report(replay.time, bound)
        return Solution(steps, budget, replay.peak_bytes, replay.time, status, bound, self.settings.solver, restricted)

    def _outcome(self, task: Task) -> tuple[Outcome, bool]:
        """And whether more time could have changed it."""
        is_program = self.settings.solver in _INTEGER_PROGRAMS
        if self.solver.direct:
            if task.budget_bytes < least_peak(self.whole):
                return Outcome(None), False
            task = replace(task, clock=task.clock.at_least(_GRACE_S))
        elif is_program:  # its floor is quick to find
            self.watch.is_floor_due = False
        try:
            outcome = self.solver.run(task)
        except OutOfTime:
            return Outcome(None), True
        return outcome, is_program and not outcome.exhausted and task.clock.left_s() <= 0

    def _bound(self, task: Task, budget_bytes: int, outcome: Outcome, plan: Plan) -> float:
        whole = self.whole
        if budget_bytes < least_peak(whole):
            return math.inf
        if outcome.lower_bound is not None and task.numbered is whole and task.budget_bytes == budget_bytes:
            return outcome.lower_bound
        simple = least_time(whole, budget_bytes)
        if task.fits(plan) and task.numbered.time(plan) <= simple * (1 + CLOSED_GAP):
            return simple
        clock = self.clock.at_least(min(_GRACE_S, self.settings.time_limit)).within(_BOUND_S)
        if not replace(task, clock=clock).allows_plan(_BOUND_PLANS):
            return simple
        return max(simple, cut_bound(whole, budget_bytes, clock))

    def _shortfall(self, lean: Plan, budget_bytes: int, status: str, exhausted: bool) -> Shortfall:
        problem, steps = self.numbered.problem, self.numbered.steps(lean)
        peak_bytes = self.numbered.peak(lean)
        lacking = "has no schedule" if exhausted else "found no schedule"
        verdict = "No schedule can fit" if status == INFEASIBLE else f"The solver {self.settings.solver} {lacking}"
        figures = budget_bytes, self._budget_for(peak_bytes), peak_bytes
        return Shortfall(verdict, status, *figures, describe_peak(problem, steps), *result_bytes(problem))
