"""What every solver is given and gives back, and the registry of solvers."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

from .index import Index, Plan

T = TypeVar("T")


class Cancelled(Exception):
    """Unwinds a solver's threads after Ctrl-C."""


@dataclass(frozen=True)
class Clock:
    deadline: float
    cancelled: threading.Event = field(default_factory=threading.Event)

    def left_s(self) -> float:
        if self.cancelled.is_set():
            raise Cancelled
        return self.deadline - time.monotonic()

    def within(self, time_s: float) -> "Clock":
        return Clock(min(self.deadline, time.monotonic() + time_s), self.cancelled)


@dataclass(frozen=True)
class Task:
    """`start` is a plan that is known to fit. `least_memory` looks, once, for the plan with the lowest peak."""

    index: Index
    budget_bytes: int
    clock: Clock
    least_memory: Callable[[], Plan | None]
    seed: int = 0
    start: Plan | None = None

    def fits(self, plan: Plan | None) -> bool:
        return plan is not None and self.index.peak(plan) <= self.budget_bytes


@dataclass(frozen=True)
class Outcome:
    """A plan within the budget or None, and a time that no plan in any order can beat."""

    plan: Plan | None
    lower_bound: float = 0.0


Solver = Callable[[Task], Outcome]
SOLVERS: dict[str, Solver] = {}


def solver(name: str) -> Callable[[Solver], Solver]:
    """Register a solver. That makes it a choice of `solver=`, and enrols it in the shared tests."""

    def register(function: Solver) -> Solver:
        SOLVERS[name] = function
        return function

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
