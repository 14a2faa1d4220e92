"""What every solver is given and gives back, and the registry of solvers."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

from .clock import STEP_S
from .clock import Clock as Clock
from .clock import OutOfTime as OutOfTime
from .numbered import NumberedProblem, Plan
from .settings import Settings

T = TypeVar("T")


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

    def allows_plan(self, plans: float = 1) -> bool:
        """Whether there is time to build so many plans that run each op once."""
        return self.clock.allows(plans * STEP_S * len(self.numbered.of_op))

    def check_plan(self, plans: float = 1) -> None:
        if not self.allows_plan(plans):
            raise OutOfTime

    def while_allowed(self, items: Iterable[T], plans: float) -> Iterator[T]:
        """The first item, and then each for which there is time to build so many plans."""
        for at, item in enumerate(items):
            if not self.allows_plan(plans) and at:
                return
            yield item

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
"""Is given a ration and no deadline, and every step takes one unit of time, so it always finds the same.

It builds its first plan even if the ration is used up.
"""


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
