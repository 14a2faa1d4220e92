"""How long a solver may go on: until a deadline, or for a fixed amount of work."""

import math
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

# What work takes on a usual core. These decide whether it is begun, so they must not be measured.
STEP_S = 8e-6  # building, tidying and judging one step of a plan
MOVE_S = 5e-6  # one move of the local search


class Cancelled(Exception):
    """Unwinds a solver's threads after Ctrl-C."""


class OutOfTime(Exception):
    """Ends work that has no partial result to give."""


@dataclass
class Ration:
    """Seconds of work by estimate, so that the same work is done on any machine. One thread draws on it.

    After one refusal it allows nothing more. So a larger ration does all that a smaller one does, and then goes on.
    """

    left_s: float


@dataclass(frozen=True)
class Clock:
    """Without a deadline the work is counted instead, so that results can be repeated.

    `held_back_s` says how much of the time until the deadline is, for now, kept for other work. `has_refused` is
    set once work was left undone for lack of time.
    """

    deadline: float = math.inf
    cancelled: threading.Event = field(default_factory=threading.Event)
    held_back_s: Callable[[], float] = float
    ration: Ration | None = None
    has_refused: threading.Event = field(default_factory=threading.Event)

    @property
    def is_stopped(self) -> bool:
        return self.deadline == math.inf

    def left_s(self) -> float:
        if self.cancelled.is_set():
            raise Cancelled
        return self.deadline - self.held_back_s() - time.monotonic()

    def allows(self, cost_s: float) -> bool:
        """Whether to begin work that cannot be interrupted, and usually takes this long."""
        if self.ration is not None:
            self.ration.left_s -= cost_s
        if self.left_s() <= cost_s:
            self.has_refused.set()
            return False
        return self.ration is None or self.ration.left_s >= 0

    def check(self, cost_s: float = 0.0) -> None:
        if not self.allows(cost_s):
            raise OutOfTime

    def within(self, time_s: float) -> "Clock":
        return self if self.is_stopped else self._after(min(self.left_s(), time_s))

    def at_least(self, time_s: float) -> "Clock":
        return self if self.is_stopped else self._after(max(self.left_s(), time_s))

    def _after(self, time_s: float) -> "Clock":
        return Clock(time.monotonic() + time_s, self.cancelled)

    def share(self, share: float) -> "Clock":
        return self.within(self.left_s() * share)

    def progress(self) -> Callable[[], float]:
        """A function that goes from 0, now, to 1 at the deadline."""
        total_s = min(max(self.left_s(), 1e-3), sys.float_info.max)
        return lambda: 1 - min(self.left_s(), total_s) / total_s

    def stopped(self, ration_s: float | None = None) -> "Clock":
        return Clock(math.inf, self.cancelled, ration=None if ration_s is None else Ration(ration_s))

    def forked(self) -> "Clock":
        """For another thread, with a ration of its own as large as what is left of this one."""
        return self if self.ration is None else self.stopped(self.ration.left_s)
