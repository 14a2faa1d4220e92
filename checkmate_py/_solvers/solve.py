"""Runs a solver within its time limit, and has the simulator check what comes back."""

import math
import numbers
import time
from collections.abc import Callable
from concurrent.futures import wait
from functools import cache
from typing import TypeVar

from .._budget import format_bytes, parse_budget
from .._errors import BudgetTooSmall, CheckmateError, brief
from .._problem import Problem
from .._progress import progress_bar
from .._simulator import Replay, simulate
from .._solution import FEASIBLE, OPTIMAL, Solution, check_solution
from .auto import CLOSED_GAP
from .bounds import least_time
from .floor import least_memory
from .index import Index, Plan
from .seeds import keep_all
from .task import SOLVERS, Clock, Task, in_background

T = TypeVar("T")

_POLL_S = 0.1
_UNWIND_S = 0.5
_NO_VALID_ORDER = (
    "No valid schedule was found at any budget. Look for a value that is overwritten, or not made, by an op "
    "that may run only once, and that is needed later."
)


def solve(
    problem: Problem, budget: int | float | str, *, solver: str = "auto", time_limit: float = 30, seed: int = 0
) -> Solution:
    """The fastest schedule that `solver` finds for `problem` within `budget`, in about `time_limit` seconds."""
    check_options(solver, time_limit)
    wanted = parse_budget(budget)
    clock = Clock(time.monotonic() + time_limit)
    index = Index(problem)
    budget_bytes = wanted.in_bytes(eager_cost(problem).peak_bytes if wanted.kind == "share" else 0)
    return _watch(lambda: _solve(index, budget_bytes, solver, clock, seed), clock, time_limit)


def check_options(solver: str, time_limit: float) -> None:
    if not isinstance(solver, str) or solver not in SOLVERS:
        raise CheckmateError(f"There is no solver {brief(solver)}. Choose from: {', '.join(SOLVERS)}.")
    if isinstance(time_limit, bool) or not isinstance(time_limit, numbers.Real) or not 0 < time_limit < math.inf:
        raise CheckmateError(f"The time limit must be a positive number of seconds, found {brief(time_limit)}.")


def eager_cost(problem: Problem) -> Replay:
    """The cost of the given order with everything kept, and each op's first variant that can run."""
    index = Index(problem)
    plan = keep_all(index)
    if plan is None:
        raise CheckmateError("The ops cannot run in their given order, so there is no eager peak. Give bytes.")
    return simulate(problem, index.steps(plan))


def _watch(work: Callable[[], T], clock: Clock, time_limit: float) -> T:
    """The work has its own thread, so that this one hears Ctrl-C while compiled code runs."""
    running = in_background(work)
    try:
        with progress_bar("Solving", time_limit, "s") as bar:
            while not wait([running], _POLL_S).done:
                bar.update(min(time_limit - clock.left_s(), time_limit) - bar.n)
    finally:
        clock.cancelled.set()
        wait([running], _UNWIND_S)
    return running.result()


def _solve(index: Index, budget_bytes: int | None, solver: str, clock: Clock, seed: int) -> Solution:
    @cache
    def leanest() -> Plan | None:
        return least_memory(index.problem, clock)

    def floor() -> Plan:
        plan = keep_all(index) if solver == "keep-all" else leanest()
        if plan is None:
            raise CheckmateError(_NO_VALID_ORDER)
        return plan

    start = floor() if budget_bytes is None else None
    limit = index.peak(floor()) if budget_bytes is None else budget_bytes
    outcome = SOLVERS[solver](Task(index, limit, clock, leanest, seed, start))
    if outcome.plan is None:
        raise _too_small(index, floor(), limit)
    steps = index.steps(outcome.plan)
    replay = simulate(index.problem, steps)
    bound = min(max(outcome.lower_bound, least_time(index, limit)), replay.time)
    status = OPTIMAL if replay.time <= bound * (1 + CLOSED_GAP) else FEASIBLE
    solution = Solution(steps, limit, replay.peak_bytes, replay.time, status, bound, solver)
    check_solution(index.problem, solution)
    return solution


def _too_small(index: Index, lean: Plan, budget_bytes: int) -> BudgetTooSmall:
    problem = index.problem
    replay = simulate(problem, index.steps(lean))
    choice = index.choices[lean[replay.peak_step]]
    op = problem.ops[choice.op]
    largest = sorted(replay.held_at_peak, key=lambda value: -problem.values[value])
    held = ", ".join(f"{value} ({format_bytes(problem.values[value])})" for value in largest[:3])
    if rest := sum(problem.values[value] for value in largest[3:]):
        held += f" and {format_bytes(rest)} in {len(largest) - 3} smaller values"
    return BudgetTooSmall(
        f"No schedule was found within {budget_bytes} bytes ({format_bytes(budget_bytes)}). The smallest budget "
        f"that works is {replay.peak_bytes} bytes ({format_bytes(replay.peak_bytes)}). It is set at {op.name}"
        f"{f' in {op.module}' if op.module else ''}, which needs {format_bytes(choice.workspace)} of workspace "
        f"while holding {held}. Raise the budget, or use a smaller batch.",
        replay.peak_bytes,
    )
