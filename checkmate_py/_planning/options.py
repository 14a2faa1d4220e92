"""What the user has asked of a plan."""

import logging
from dataclasses import dataclass

from .._core.budget import Budget, parse_budget, parse_size, warn_if_like_a_percentage
from .._core.errors import CheckmateError, brief
from .._core.schedule import LIVE, TRACE
from .._solvers import Settings, check_settings

log = logging.getLogger("checkmate_py")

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
    fuse: bool = False
    is_compiled: bool = False  # by torch.compile, which asks for fused kernels where they can be had

    @property
    def fuses(self) -> bool:
        return self.fuse or self.is_compiled

    @staticmethod
    def read(
        budget: object, solver_options: dict, exact: bool = False, reserve: object = 0, drop_logits: bool = False,
        arena: bool = False, capture: object = "auto", fuse: bool = False,
    ) -> "Options":  # fmt: skip
        for name, flag in (("exact", exact), ("drop_logits", drop_logits), ("arena", arena), ("fuse", fuse)):
            if not isinstance(flag, bool):
                raise CheckmateError(f"`{name}` must be True or False, found {brief(flag)}.")
        word = capture.strip().lower() if isinstance(capture, str) else ""
        if word not in ("auto", TRACE, LIVE):
            raise CheckmateError(f"`capture` must be 'auto', 'trace' or 'live', found {brief(capture)}.")
        settings = check_settings(({"margin": _ARENA_MARGIN} if arena else {}) | solver_options)
        reserve_bytes = parse_size(reserve, "the reserve")
        warn_if_like_a_percentage(asked := parse_budget(budget))
        options = Options(asked, settings, exact, reserve_bytes, drop_logits, arena, word, fuse)
        if fuse and (reason := why_not_fused(options)):
            raise CheckmateError(f"`fuse=True` cannot be had here: {reason}. Leave one of the two out.")
        return options


def note_not_fused(name: str, reason: str) -> None:
    log.warning("torch.compile of %s does not mean fuse=True here: %s.", name, reason)


def why_not_fused(options: Options) -> str:
    if options.exact:
        return "`exact=True` asks for eager's bits, and a fused kernel rounds otherwise"
    if options.capture == LIVE:
        return "live capture runs eager's own ops"
    return "" if options.settings.solver == "auto" else f"the solver {options.settings.solver!r} takes no rewrites"
