"""One time limit for all the solves that one request of the user leads to."""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from .settings import Settings
from .task import Clock


@dataclass
class TimeLimit:
    """Only solving uses it up. What happens between two solves, such as profiling, does not."""

    left_s: float


_current: ContextVar[TimeLimit | None] = ContextVar("time_limit", default=None)


@contextlib.contextmanager
def one_time_limit(settings: Settings) -> Iterator[TimeLimit]:
    """Each solve inside gets its own limit, or what is left of this one if that is less. The outermost counts."""
    limit = _current.get() or TimeLimit(settings.time_limit)
    token = _current.set(limit)
    try:
        yield limit
    finally:
        _current.reset(token)


@contextlib.contextmanager
def spending(settings: Settings) -> Iterator[Clock]:
    """The clock of one solve."""
    with one_time_limit(settings) as limit:
        began = time.monotonic()
        try:
            yield Clock() if settings.work else Clock(began + min(settings.time_limit, limit.left_s))
        finally:
            limit.left_s = max(limit.left_s - (time.monotonic() - began), 0)
