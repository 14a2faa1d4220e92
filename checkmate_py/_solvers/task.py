"""What every solver is given and gives back, and the registry of solvers."""

import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

from .numbered import NumberedProblem, Plan
from .settings import Settings

T = TypeVar("T")


class Cancelled(Exception):
    """Unwinds a solver's threads after Ctrl-C."""


class OutOfTime(Exception):
    """Ends work that has no partial result to give."""


@dataclass(frozen=True)
class Clock:
    """Without a deadline the work is counted instead, so that results can be repeated."""

    deadline: float = math.inf
    cancelled: threading.Event = field(default_factory=threading.Event)

    @property
    def is_stopped(self) -> bool:
        return self.deadline == math.inf

    def left_s(self) -> float:
        if self.cancelled.is_set():
            raise Cancelled
        return self.deadline - time.monotonic()

    def check(self) -> None:
        if self.left_s() <= 0:
            raise OutOfTime

    def within(self, time_s: float) -> "Clock":
        return self if self.is_stopped else Clock(min(self.deadline, time.monotonic() + time_s), self.cancelled)

    def share(self, share: float) -> "Clock":
        return self.within(self.left_s() * share)

    def progress(self) -> Callable[[], float]:
        """A function that goes from 0, now, to 1 at the deadline."""
        total_s = min(max(self.left_s(), 1e-3), sys.float_info.max)
        return lambda: 1 - min(self.left_s(), total_s) / total_s

    def stopped(self) -> "Clock":
        return Clock(math.inf, self.cancelled)


@dataclass(frozen=True)
class Task:
    """`floor` gives the solver's plan with the lowest peak, found once. `start` is a plan that is known to fit.

    `report` shows the user the time of the best plan that fits so far (infinite if none does), and the lower bound.
    """

    numbered: NumberedProblem
    budget_bytes: int
    clock: Clock
    settings: Settings = field(default_factory=Settings)
    floor: Callable[[], Plan | None] = lambda: None
    start: Plan | None = None
    report: Callable[[float, float], None] = lambda time, bound: None

    def fits(self, plan: Plan | None) -> bool:
        return plan is not None and self.numbered.peak(plan) <= self.budget_bytes

    def best(self, plans: list[Plan | None]) -> Plan | None:
        """The fastest that fits or, if none does, the one with the lowest peak."""
        found = (plan for plan in plans if plan is not None)
        return min(found, key=lambda plan: self.numbered.rank(plan, self.budget_bytes), default=None)


@dataclass(frozen=True)
class Outcome:
    """`plan` may be over the budget, or None. `exhausted` says that the solver's own space holds nothing better.

    No plan of the task, in any order, beats `lower_bound`; none in the solver's own space beats `restricted_bound`.
    """

    plan: Plan | None
    exhausted: bool = False
    lower_bound: float | None = None
    restricted_bound: float | None = None


Run = Callable[[Task], Outcome]
Floor = Callable[[Task], Plan | None]
"""Is given a task without a deadline, in which every step takes one unit of time, so it always finds the same."""


@dataclass(frozen=True)
class Solver:
    """A `direct` solver builds its plan without a long search, so `auto` starts from it."""

    run: Run
    floor: Floor
    direct: bool


SOLVERS: dict[str, Solver] = {}


def solver(name: str, floor: Floor | None = None, direct: bool = False) -> Callable[[Run], Run]:
    """Register a solver. That makes it a choice of `solver=`, and enrols it in the shared tests.

    Without `floor`, its lowest peak is that of the plan that it gives for a budget of nothing.
    """

    def register(run: Run) -> Run:
        SOLVERS[name] = Solver(run, floor or (lambda task: run(task).plan), direct)
        return run

    return register


def in_background(work: Callable[[], T]) -> "Future[T]":
    """Run on a daemon thread. A pool's threads would hold up the exit after Ctrl-C while numba compiles."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True, name="checkmate-solver").start()
    return future
