"""A search space for the MILP is a list of steps that may run, in the order that they would."""

from dataclasses import dataclass

from ..numbered import NOTHING


@dataclass(frozen=True)
class Candidate:
    """At most one of `variants` runs here; exactly one if `forced`. `start` is the warm start's, or NOTHING."""

    variants: tuple[int, ...]
    forced: bool = False
    start: int = NOTHING
