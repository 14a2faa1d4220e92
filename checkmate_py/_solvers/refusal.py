"""A solver's refusal, with the facts from which its callers can give better advice."""

from dataclasses import replace
from typing import Any

from .._core.errors import BudgetTooSmall
from .._core.shortfall import Shortfall
from .settings import Settings

_HURRIED_S = 0.01


class Unsolved(BudgetTooSmall):
    def __init__(self, shortfall: Shortfall) -> None:
        super().__init__(str(shortfall), shortfall.smallest_bytes, shortfall.status)
        self.shortfall = shortfall

    def __reduce__(self) -> tuple[Any, ...]:
        return self.shortfall.refusal().__reduce__()


def unrestricted(settings: Settings) -> tuple[Settings, list[str]]:
    """The settings that find the lowest peak, and spend no time on speed. The list says what the user would change."""
    changes = ["leave out `without`"] * bool(settings.without) + ["use the solver auto"] * (settings.solver != "auto")
    return replace(settings, solver="auto", without=(), write_model=None, time_limit=_HURRIED_S, work=None), changes
