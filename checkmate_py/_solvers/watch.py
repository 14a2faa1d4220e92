"""Keeps the time of one solve, and shows how far it has come."""

import math
import time

from .._core.problem import Problem
from .._core.progress import Phase
from .clock import STEP_S, Clock
from .settings import FLOOR_SHARE, Settings
from .time_limit import TimeLimit

_FINISHING_PLANS = 3  # tidying and replaying the answer takes as long as building so many plans
_FLOOR_MARGIN = 1.2  # a ration is only an estimate


class Watch:
    """The search for the lowest peak cannot be cut short. So its share of the limit is held back while nothing fits."""

    def __init__(self, problem: Problem, settings: Settings, limit: TimeLimit, shown: Phase) -> None:
        self.shown, self.is_floor_due = shown, True
        self._unit = " s" if problem.device else ""
        allowed_s = min(settings.time_limit, limit.left_s)
        held_s = max(_FLOOR_MARGIN * FLOOR_SHARE * limit.total_s - (limit.left_s - allowed_s), 0)
        deadline = time.monotonic() + allowed_s - _FINISHING_PLANS * STEP_S * len(problem.ops)
        self.clock = Clock() if settings.work else Clock(deadline, held_back_s=lambda: held_s * self.is_floor_due)

    def report(self, best_time: float, bound: float) -> None:
        if best_time == math.inf:
            return self.shown.note("nothing fits yet")
        self.is_floor_due = False
        gap = f", gap {max(1 - bound / best_time, 0):.1%}" if bound and best_time else ""
        self.shown.note(f"best time {best_time:.4g}{self._unit}{gap}")
