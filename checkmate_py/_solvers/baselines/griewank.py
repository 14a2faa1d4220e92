"""Griewank and Walther's revolve (2000): binomial checkpointing, optimal when all groups are alike."""

from collections.abc import Iterator
from functools import partial
from itertools import count, takewhile
from math import comb, isqrt

from ..chain import Action, Chain, linearize
from ..clock import STEP_S
from ..numbered import Plan
from ..plans import most_steps
from ..task import Outcome, Task, solver


def _repetitions(length: int, slots: int) -> int:
    """The fewest times that a step must be advanced over."""
    times = 0
    while comb(slots + times, slots) < length:
        times += 1
    return times


def revolve(length: int, slots: int) -> Iterator[Action]:
    """`slots` counts the checkpoint of the input. Each group runs forward once more just before its backward."""
    pending = [(0, length, slots)]
    while pending:
        start, end, free = pending.pop()
        if end - start == 1:
            yield from (("F", start), ("B", start))
            continue
        times = _repetitions(end - start, free)
        # The optimal splits leave at most beta(free, times - 1) steps on the left, at most beta(free - 1, times)
        # on the right, and on either side no fewer than the next lower bound.
        most_left, least_right = comb(free + times - 1, free), comb(free + times - 2, free - 1)
        middle = start + min(most_left, end - start - least_right)
        yield from (("F", at) for at in range(start, middle))
        pending += [(start, middle, free), (middle, end, free - 1)]


def _plan(chain: Chain, slots: int) -> Plan | None:
    return chain.plan(revolve(len(chain.groups), slots))


def _forward_steps(chain: Chain, slots: int) -> int:
    return _repetitions(len(chain.groups), slots) * sum(len(group.forward) for group in chain.groups)


def _fewest_slots(chain: Chain) -> int:
    return next(slots for slots in count(1) if _forward_steps(chain, slots) <= most_steps(chain.numbered))


def _allows(task: Task, chain: Chain, slots: int) -> bool:
    return task.clock.allows(STEP_S * (_forward_steps(chain, slots) + len(task.numbered.of_op)))


def _floor(task: Task) -> Plan | None:
    """The square root of the chain's length gives a short plan. Then come the fewest checkpoints, and ever more."""
    chain = linearize(task.numbered, task.settings.common_nodes)
    if chain is None:
        return None
    length, fewest = len(chain.groups), _fewest_slots(chain)
    more = (fewest + (1 << at) - 1 for at in range((length - fewest + 1).bit_length()))
    plans = [_plan(chain, max(isqrt(2 * length), fewest))]
    plans += [_plan(chain, slots) for slots in takewhile(partial(_allows, task, chain), more)]
    return task.best(plans)


@solver("griewank", _floor, direct=True)
def griewank(task: Task) -> Outcome:
    """The most checkpoints that fit, by bisection."""
    chain = linearize(task.numbered, task.settings.common_nodes)
    if chain is None:
        return Outcome(None)
    low, high = _fewest_slots(chain), len(chain.groups)
    plans: list[Plan | None] = []
    while low <= high and _allows(task, chain, slots := (low + high) // 2):
        plans.append(_plan(chain, slots))
        low, high = (slots + 1, high) if task.fits(plans[-1]) else (low, slots - 1)
    return Outcome(task.best(plans))
