"""The best plan and the best bound so far, which the threads of `auto` share."""

import math
import threading

from .numbered import Plan
from .task import Task

CLOSED_GAP = 1e-4
_GOOD_GAP = 0.01  # will do for a user who has set no time limit


class Incumbent:
    def __init__(self, task: Task, bound: float) -> None:
        self.task, self.bound = task, bound
        self.plan: Plan | None = None
        self.rank: tuple[float, float] = math.inf, math.inf
        self.wanted_gap = CLOSED_GAP if task.settings.is_patient else _GOOD_GAP
        self.is_given_up = False
        self._lock = threading.Lock()

    def offer(self, *plans: Plan | None, bound: float = 0.0) -> None:
        task = self.task
        ranked = [(task.numbered.rank(plan, task.budget_bytes), plan) for plan in plans if plan is not None]
        with self._lock:
            for rank, plan in ranked:
                if rank < self.rank:
                    self.rank, self.plan = rank, plan
            self.bound = max(self.bound, bound)
            task.report(self.time, self.bound)

    @property
    def time(self) -> float:
        """Infinite while nothing fits."""
        peak_bytes, time = self.rank
        return time if peak_bytes <= self.task.budget_bytes else math.inf

    def is_closed_by(self, bound: float) -> bool:
        """An infinite bound proves that nothing fits, which closes it too."""
        return self.time <= bound * (1 + self.wanted_gap)

    @property
    def is_closed(self) -> bool:
        return self.is_closed_by(self.bound)

    @property
    def is_done(self) -> bool:
        return self.is_closed or self.is_given_up
