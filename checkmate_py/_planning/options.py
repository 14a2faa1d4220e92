"""What the user has asked of a plan."""

from dataclasses import dataclass

from .._core.budget import Budget, parse_budget, parse_size, warn_if_like_a_percentage
from .._core.errors import CheckmateError, brief
from .._core.schedule import LIVE, TRACE
from .._solvers import Settings, check_settings

_ARENA_MARGIN = 0.05  # room for the holes in an arena


@dataclass(frozen=True)
class Options:
    budget: Budget
    settings: Settings
    exact: bool = False
    reserve_bytes: int = 0
    drop_logits: bool = False
    arena: bool = False
    capture: str = "auto"

    @staticmethod
    def read(
        budget: object, solver_options: dict, exact: bool = False, reserve: object = 0, drop_logits: bool = False,
        arena: bool = False, capture: object = "auto",
    ) -> "Options":  # fmt: skip
        for name, flag in (("exact", exact), ("drop_logits", drop_logits), ("arena", arena)):
            if not isinstance(flag, bool):
                raise CheckmateError(f"`{name}` must be True or False, found {brief(flag)}.")
        word = capture.strip().lower() if isinstance(capture, str) else ""
        if word not in ("auto", TRACE, LIVE):
            raise CheckmateError(f"`capture` must be 'auto', 'trace' or 'live', found {brief(capture)}.")
        settings = check_settings(({"margin": _ARENA_MARGIN} if arena else {}) | solver_options)
        reserve_bytes = parse_size(reserve, "the reserve")
        warn_if_like_a_percentage(asked := parse_budget(budget))
        return Options(asked, settings, exact, reserve_bytes, drop_logits, arena, word)
