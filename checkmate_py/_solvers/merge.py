"""Takes the best parts of two plans.

A search seldom gets every part of a plan right at once, and two searches go wrong in different parts. So the plans are
laid side by side. The steps on which they agree stay fixed, and the integer program chooses among the others.
"""

from difflib import SequenceMatcher

from .ilp.candidates import Candidate
from .ilp.milp import Milp
from .numbered import NumberedProblem, Plan
from .task import Clock, OutOfTime, Task

_MOST_STEPS, _MOST_CHOICES = 5000, 400  # beyond these, the program is seldom solved in time


def merge(task: Task, plan: Plan, other: Plan, clock: Clock) -> Plan | None:
    """`plan` fits. None if the program found nothing in time, or was not worth trying."""
    if plan == other or len(plan) > _MOST_STEPS:
        return None
    candidates = side_by_side(task.numbered, plan, other)
    if sum(not each.forced or len(each.variants) > 1 for each in candidates) > _MOST_CHOICES:
        return None
    try:
        return Milp(task.numbered, candidates, task.budget_bytes, clock).solve(clock, task.settings.backend).plan
    except OutOfTime:
        return None


def side_by_side(numbered: NumberedProblem, plan: Plan, other: Plan) -> list[Candidate]:
    """Both plans can be picked from these, and `plan` is the start."""
    ops, other_ops = ([numbered.variants[k].op for k in each] for each in (plan, other))
    candidates = []
    for tag, first, last, other_first, other_last in SequenceMatcher(None, ops, other_ops, False).get_opcodes():
        ours, theirs = plan[first:last], other[other_first:other_last]
        if tag == "equal":
            candidates += [Candidate(tuple(sorted({a, b})), True, a) for a, b in zip(ours, theirs, strict=True)]
        else:
            candidates += [Candidate((k,), start=k) for k in ours] + [Candidate((k,)) for k in theirs]
    return candidates
