"""The best plan and the best bound so far, which the threads of `auto` share."""

import math
import threading
import time

from .merge import merge
from .numbered import Plan
from .task import Task

CLOSED_GAP = 1e-4
_MERGE_S, _MERGE_SHARE = 0.25, 0.05  # one merge may take this long, or this share of the time so far
_MOST_WASTED = 0.2  # of the time, on merges that gain nothing
_MERGED_WITHIN = 0.015  # a plan that is slower by more has little to give


class Incumbent:
    def __init__(self, task: Task, bound: float, uses_programs: bool) -> None:
        self.task, self.bound, self.uses_programs = task, bound, uses_programs
        self.plan: Plan | None = None
        self.rank: tuple[float, float] = math.inf, math.inf
        self.wanted_gap = CLOSED_GAP if task.settings.is_patient else task.settings.good_gap
        self.is_given_up = False
        self._lock = threading.Lock()
        self._began, self._wasted_s = time.monotonic(), 0.0

    def offer(self, *plans: Plan | None, bound: float = 0.0) -> None:
        task = self.task
        ranked = [(task.numbered.rank(plan, task.budget_bytes), plan) for plan in plans if plan is not None]
        with self._lock:
            for rank, plan in ranked:
                if rank < self.rank:
                    self.rank, self.plan = rank, plan
            self.bound = max(self.bound, bound)
            task.report(self.time, self.bound)

    def merge(self, plan: Plan) -> None:
        """Offers the plan, and what the integer program makes of it and the best one."""
        task, before, began = self.task, self.plan, time.monotonic()
        self.offer(plan)
        best, best_time = self.plan, self.time
        other = before if best is plan else plan
        if not (self.uses_programs and task.settings.is_patient and best and other) or best_time == math.inf:
            return
        has_wasted = not task.clock.is_stopped and self._wasted_s > _MOST_WASTED * (began - self._began)
        if self.is_done or has_wasted or task.numbered.time(other) > best_time * (1 + _MERGED_WITHIN):
            return
        self.offer(merge(task, best, other, task.clock.within(max(_MERGE_S, _MERGE_SHARE * (began - self._began)))))
        if self.time > best_time * (1 - CLOSED_GAP):
            self._wasted_s += time.monotonic() - began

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
