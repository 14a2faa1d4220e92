"""Chen, Xu, Zhang and Guestrin (2016): keep the segments' ends, and run each segment again for its backward."""

import math
from itertools import pairwise

import numpy as np

from ..chain import Action, Chain, linearize
from ..numbered import Plan
from ..task import Outcome, Task, solver

_THRESHOLDS = 16


def _plan(chain: Chain, starts: list[int]) -> Plan | None:
    count = len(chain.groups)
    actions: list[Action] = [("F", at) for at in range(count)]
    for start, end in reversed(list(pairwise([*starts, count]))):
        if end < count:  # the last segment has just run
            actions += [("F", at) for at in range(start, end)]
        actions += [("B", at) for at in reversed(range(start, end))]
    return chain.plan(actions)


@solver("chen-sqrt", direct=True)
def chen_sqrt(task: Task) -> Outcome:
    """Segments of equal length, the square root of the chain's. The budget plays no part."""
    chain = linearize(task.numbered, task.settings.common_nodes)
    if chain is None:
        return Outcome(None)
    count = len(chain.groups)
    return Outcome(_plan(chain, list(range(0, count, round(math.sqrt(count))))), exhausted=True)


@solver("chen-greedy", direct=True)
def chen_greedy(task: Task) -> Outcome:
    """A segment ends when what it stores passes a threshold, which is searched on a grid."""
    chain = linearize(task.numbered, task.settings.common_nodes)
    if chain is None:
        return Outcome(None)
    stored = [task.numbered.bytes_of(chain.saved(group)) for group in chain.groups]
    total = max(sum(stored), 1)
    splits = set()
    for threshold in np.geomspace(total / len(stored), total + 1, _THRESHOLDS):
        starts, held = [0], 0
        for at, size in enumerate(stored[:-1]):
            held += size
            if held >= threshold:
                starts, held = [*starts, at + 1], 0
        splits.add(tuple(starts))
    # The likeliest comes first, in case there is no time for the others.
    ordered = sorted(splits, key=lambda starts: (abs(math.log(len(starts) ** 2 / len(stored))), starts))
    return Outcome(task.best([_plan(chain, list(starts)) for starts in task.while_allowed(ordered, plans=2)]))
