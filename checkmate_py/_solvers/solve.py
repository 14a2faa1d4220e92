"""Runs a solver within its time limit, and has the simulator check what comes back."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from .._core.budget import Budget, parse_budget
from .._core.errors import CheckmateError, brief
from .._core.problem import Problem, Step
from .._core.progress import phase
from .._core.shortfall import Shortfall, describe_peak, result_bytes
from .._core.simulator import Replay, simulate
from .._core.solution import FEASIBLE, INFEASIBLE, NOT_FOUND, OPTIMAL, RESTRICTED, Solution, check_solution
from .auto import CLOSED_GAP
from .bounds import least_peak, least_time
from .cut_bound import choose_cuts, cut_bound
from .families import switch_off
from .ilp.backends import check_backend
from .numbered import NumberedProblem, Plan
from .plans import keep_all
from .refusal import Unsolved, unrestricted
from .settings import Settings, read_settings
from .task import SOLVERS, Clock, Outcome, OutOfTime, Task, in_background
from .time_limit import spending

T = TypeVar("T")

_POLL_S = 0.1
_UNWIND_S = 0.5
_BOUND_S = 2.0
_INTEGER_PROGRAMS = ("checkmate", "checkmate-lp", "gist+checkmate", "monet")


def solve(problem: Problem, budget: int | float | str, **options: Any) -> Solution:
    """The fastest schedule that is found for `problem` within `budget`.

    The options are solver, time_limit, seed, work, margin, without, backend, write_model, mem_slots and
    common_nodes. docs/solvers.md describes them.
    """
    if not isinstance(problem, Problem):
        raise CheckmateError(f"Expected a Problem, found {brief(problem)}. Read a file with checkmate_py.load_problem.")
    asked, settings = parse_budget(budget), check_settings(options)
    try:
        return solve_with(problem, asked, settings)
    except Unsolved as error:
        shortfall = replace(error.shortfall, is_given_in_bytes=asked.kind == "bytes")
    freer, changes = unrestricted(settings)
    if changes and shortfall.status != INFEASIBLE:
        least = solve_with(problem, Budget("min"), freer).budget_bytes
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
    with spending(settings) as clock:
        budget_bytes = budget.in_bytes(eager_peak_bytes(problem) if budget.kind == "share" else 0)
        return _watch(lambda: _Solving(problem, settings, clock).solve(budget_bytes, start), clock, settings.time_limit)


def leanest_steps(problem: Problem, settings: Settings) -> tuple[Step, ...]:
    """The solver's floor: its steps with the lowest peak, which are the same in every run."""
    clock = Clock()
    solving = _Solving(problem, settings, clock)
    return solving.numbered.steps(_watch(solving.lean, clock, settings.time_limit))


def could_fit(problem: Problem, budget_bytes: int) -> bool:
    """False if some op does not fit even on its own."""
    return least_peak(NumberedProblem(problem)) <= budget_bytes


def eager_cost(problem: Problem) -> Replay:
    """The cost of the given order with everything kept, and each op's first variant that can run."""
    numbered = NumberedProblem(problem)
    plan = keep_all(numbered)
    if plan is None:
        raise CheckmateError("The ops cannot run in their given order, so there is no eager peak. Give bytes.")
    return simulate(problem, numbered.steps(plan))


def eager_peak_bytes(problem: Problem) -> int:
    """What a share is a share of."""
    return problem.eager_peak_bytes or eager_cost(problem).peak_bytes


def _watch(work: Callable[[], T], clock: Clock, time_limit_s: float) -> T:
    """The work has its own thread, so that this one hears Ctrl-C while compiled code runs."""
    running = in_background(work)
    try:
        with phase("Solving", time_limit_s, "s"):
            while not wait([running], _POLL_S).done:
                pass
    finally:
        clock.cancelled.set()
        wait([running], _UNWIND_S)
    return running.result()


class _Solving:
    """The solver works on `numbered`, which lacks what is switched off. Bounds and statuses are about `whole`."""

    def __init__(self, problem: Problem, settings: Settings, clock: Clock) -> None:
        self.settings, self.clock, self.solver = settings, clock, SOLVERS[settings.solver]
        self.whole = NumberedProblem(problem)
        self.numbered = NumberedProblem(switch_off(problem, settings.without)) if settings.without else self.whole
        self.floor = cache(self._find_floor)

    def _find_floor(self) -> Plan | None:
        unit = NumberedProblem(self.numbered.problem, count_steps=True)
        return self.solver.floor(Task(unit, 0, self.clock.stopped(), replace(self.settings, seed=0, write_model=None)))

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

    def solve(self, budget_bytes: int | None, known: Sequence[Step]) -> Solution:
        start = self.lean() if budget_bytes is None else self.numbered.plan(known) or None
        budget = self._budget_for(self.numbered.peak(self.lean())) if budget_bytes is None else budget_bytes
        task = Task(self.numbered, self._usable(budget), self.clock, self.settings, self.floor, start)
        try:
            outcome = self.solver.run(task)
        except OutOfTime:
            outcome = Outcome(None)
        was_cut_short = not outcome.exhausted and self.settings.solver in _INTEGER_PROGRAMS and self.clock.left_s() <= 0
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
        if bound > replay.time * (1 + 1e-9):
            raise AssertionError(f"The lower bound {bound} is above a valid schedule's time, {replay.time}.")
        bound = min(bound, replay.time)
        exhausted = outcome.exhausted and task.fits(outcome.plan)
        status = OPTIMAL if replay.time <= bound * (1 + CLOSED_GAP) else RESTRICTED if exhausted else FEASIBLE
        restricted = None if outcome.restricted_bound is None else min(outcome.restricted_bound, replay.time)
        solution = Solution(
            steps, budget, replay.peak_bytes, replay.time, status, bound, self.settings.solver, restricted
        )
        check_solution(self.whole.problem, solution)
        return solution

    def _bound(self, task: Task, budget_bytes: int, outcome: Outcome, plan: Plan) -> float:
        whole = self.whole
        if budget_bytes < least_peak(whole):
            return math.inf
        if outcome.lower_bound is not None and task.numbered is whole and task.budget_bytes == budget_bytes:
            return outcome.lower_bound
        simple = least_time(whole, budget_bytes)
        if task.fits(plan) and task.numbered.time(plan) <= simple * (1 + CLOSED_GAP):
            return simple
        allowed_s = min(_BOUND_S, self.settings.time_limit)
        clock = self.clock if self.clock.is_stopped else Clock(time.monotonic() + allowed_s, self.clock.cancelled)
        cuts = choose_cuts(whole, whole.adopt(task.numbered, plan), 1, clock)
        return max(simple, cut_bound(whole, budget_bytes, cuts, clock))

    def _shortfall(self, lean: Plan, budget_bytes: int, status: str, exhausted: bool) -> Shortfall:
        problem, steps = self.numbered.problem, self.numbered.steps(lean)
        peak_bytes = simulate(problem, steps).peak_bytes
        lacking = "has no schedule" if exhausted else "found no schedule"
        verdict = "No schedule can fit" if status == INFEASIBLE else f"The solver {self.settings.solver} {lacking}"
        figures = budget_bytes, self._budget_for(peak_bytes), peak_bytes
        return Shortfall(verdict, status, *figures, describe_peak(problem, steps), *result_bytes(problem))
