"""Griewank and Walther's revolve (2000): binomial checkpointing, optimal when all groups are alike."""

from collections.abc import Iterator
from math import comb

from ..chain import Action, linearize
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


@solver("griewank", direct=True)
def griewank(task: Task) -> Outcome:
    """The most checkpoints that fit, by bisection."""
    chain = linearize(task.numbered, task.settings.common_nodes)
    if chain is None:
        return Outcome(None)
    length, forward_steps = len(chain.groups), sum(len(group.forward) for group in chain.groups)
    low = next(s for s in range(1, length + 1) if _repetitions(length, s) * forward_steps <= most_steps(task.numbered))
    high = length
    plans: list[Plan | None] = []
    while low <= high:
        task.clock.left_s()
        slots = (low + high) // 2
        plans.append(chain.plan(revolve(length, slots)))
        low, high = (slots + 1, high) if task.fits(plans[-1]) else (low, slots - 1)
    return Outcome(task.best(plans))
