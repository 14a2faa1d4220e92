"""A quick lower bound on the time of every valid schedule: the relaxation, with one cut."""

from .ilp.relaxation import Relaxation
from .numbered import NumberedProblem
from .plans import plain_plan, turn_of
from .precedence import MOST_OPS, Precedence
from .task import Clock, OutOfTime

_GAP = 1e-5


def first_cuts(numbered: NumberedProblem, precedence: Precedence) -> list[int]:
    """The op of the spine at which backward begins, if there is one."""
    plain, spine = plain_plan(numbered) or [], set(precedence.spine)
    later = (numbered.variants[k].op for k in plain[turn_of(numbered, plain) :])
    return [op for op in later if op in spine][:1]


def cut_bound(numbered: NumberedProblem, budget_bytes: int, clock: Clock) -> float:
    """Infinite if it proves that nothing fits, and 0 if the time ran out first or the problem is too large."""
    if len(numbered.of_op) > MOST_OPS:
        return 0.0
    try:
        precedence = Precedence(numbered, clock)
        relaxation = Relaxation(numbered, precedence, budget_bytes, first_cuts(numbered, precedence), (), clock)
    except OutOfTime:
        return 0.0
    return relaxation.solve(_GAP).bound
