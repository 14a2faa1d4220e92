"""One time limit for all the solves that one request of the user leads to."""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from .settings import Settings


@dataclass
class TimeLimit:
    """Only solving uses it up. What happens between two solves, such as profiling, does not."""

    total_s: float
    left_s: float


_current: ContextVar[TimeLimit | None] = ContextVar("time_limit", default=None)


def current_limit(settings: Settings) -> TimeLimit:
    return _current.get() or TimeLimit(settings.time_limit, settings.time_limit)


@contextlib.contextmanager
def one_time_limit(settings: Settings) -> Iterator[TimeLimit]:
    """Each solve inside gets its own limit, or what is left of this one if that is less. The outermost counts."""
    token = _current.set(limit := current_limit(settings))
    try:
        yield limit
    finally:
        _current.reset(token)


@contextlib.contextmanager
def without_time_limit() -> Iterator[None]:
    """For a user's code, whose own solves have their own limits."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


@contextlib.contextmanager
def spending(settings: Settings) -> Iterator[TimeLimit]:
    """Takes the time spent inside off the limit, at the end."""
    limit, began = current_limit(settings), time.monotonic()
    try:
        yield limit
    finally:
        limit.left_s = max(limit.left_s - (time.monotonic() - began), 0)
