"""A solver's refusal, with the facts from which its callers can give better advice."""

import math
from dataclasses import replace
from typing import Any

from .._core.errors import BudgetTooSmall
from .._core.shortfall import Shortfall
from .settings import LEAST_FLOOR_S, Settings
from .time_limit import current_limit

_HURRIED_S = 0.01
_ADVICE_SHARE = 0.5  # a ration is only an estimate


class Unsolved(BudgetTooSmall):
    def __init__(self, shortfall: Shortfall) -> None:
        super().__init__(str(shortfall), shortfall.smallest_bytes, shortfall.status)
        self.shortfall = shortfall

    def __reduce__(self) -> tuple[Any, ...]:
        return self.shortfall.refusal().__reduce__()


def unrestricted(settings: Settings) -> tuple[Settings, list[str]]:
    """The settings that find a low peak in the time that is left, and spend none on speed.

    The list says what the user would change. With that change the search goes at least as far.
    """
    changes = ["leave out `without`"] * bool(settings.without) + ["use the solver auto"] * (settings.solver != "auto")
    left_s = math.inf if settings.work else max(current_limit(settings).left_s * _ADVICE_SHARE, LEAST_FLOOR_S)
    freer = replace(settings, solver="auto", without=(), write_model=None, time_limit=_HURRIED_S, work=None)
    return replace(freer, function=None, floor_s=min(settings.floor_s, left_s)), changes
