"""Rounds of annealing: ever longer ones, or short ones of several kinds."""

import itertools
import time
from typing import NamedTuple

from .incumbent import CLOSED_GAP, Incumbent
from .local_search import Search
from .numbered import Plan


class _Kind(NamedTuple):
    """A round begins at this temperature, and with this multiple of the budget."""

    hot: float
    room: float = 1.0


_USUAL = (_Kind(1.0), _Kind(3.0))  # one for each thread
# With more room a plan sheds its recomputations, and is free to take up quite different ones.
_VARIED = (_Kind(2.0, 1.4), _Kind(1.0, 2.2), _Kind(3.0), _Kind(1.0, 1.6))
_COLD, _OPENING = 0.005, 1 / 8  # the last temperature, and the share of a round that it spends as it began
_LEAST_MOVES, _GROWTH = 10_000, 3
# For a user who has set a time limit, and for one who has not: the first round's moves for each op, and the least share
# of the time that a round must gain.
_PATIENT, _QUICK = (300, CLOSED_GAP), (100, 0.003)
_NEAR_GAP = 0.03  # further from the bound, a quick first round without gain may just have been too short
_MOST_IDLE_RESTARTS = 40
_STRAY = 0.025  # a restart goes on from where the last one ended, unless that is slower than the best by more
# Where the search for the lowest peak ends this far above the budget, more rounds are not worth the wait.
_HOPELESS = 1.1


def lengthen(incumbent: Incumbent, thread: int, most_idle: int) -> None:
    """Ends with the time or work, at the bound, or after so many rounds in a row without gain."""
    task, ops = incumbent.task, len(incumbent.task.numbered.of_op)
    moves_per_op, least_gain = _PATIENT if task.settings.is_patient else _QUICK
    moves, moves_left = max(moves_per_op * ops, _LEAST_MOVES), (task.settings.work or 0) * ops
    round_s, idle = 0.0, 0
    for number in itertools.count():
        if incumbent.is_done or task.clock.left_s() <= 0:
            return
        began, before = time.monotonic(), incumbent.rank
        if task.clock.is_stopped:
            is_last = moves_left < 2 * moves
            moves, moves_left = moves_left if is_last else moves, moves_left - moves
        else:
            is_last = task.clock.left_s() <= round_s * _GROWTH * 2
            moves *= _GROWTH**2 if is_last else 1  # moves to spare: the clock sets the pace
        _round(incumbent, incumbent.plan or [], moves, _USUAL[thread], 2 * number + thread)
        round_s, moves = time.monotonic() - began, moves * _GROWTH
        if not number and not task.settings.is_patient and incumbent.time > incumbent.bound * (1 + _NEAR_GAP):
            continue
        idle = 0 if _has_gained(incumbent, before, least_gain) else idle + 1
        if not thread and incumbent.rank[0] > task.budget_bytes:
            incumbent.offer(task.floor())
            incumbent.is_given_up = incumbent.rank[0] > _HOPELESS * task.budget_bytes
        if is_last or idle >= most_idle:
            return


def restart(incumbent: Incumbent, thread: int) -> None:
    """Where a longer round gains nothing, one of many short ones may land somewhere better. It needs a deadline."""
    task, (moves_per_op, least_gain) = incumbent.task, _PATIENT
    moves, idle = max(moves_per_op * len(task.numbered.of_op), _LEAST_MOVES), 0
    plan = incumbent.plan or []
    for number, kind in enumerate(itertools.cycle(_VARIED)):
        if incumbent.is_done or task.clock.left_s() <= 0 or idle >= _MOST_IDLE_RESTARTS:
            return
        before = incumbent.rank
        plan = _round(incumbent, plan, moves, kind, -1 - 2 * number - thread)
        if not task.fits(plan) or task.numbered.time(plan) > incumbent.time * (1 + _STRAY):
            plan = incumbent.plan or []
        idle = 0 if _has_gained(incumbent, before, least_gain) else idle + 1


def _has_gained(incumbent: Incumbent, before: tuple[float, float], share: float) -> bool:
    return any(new < old * (1 - share) for new, old in zip(incumbent.rank, before, strict=True))


def _round(incumbent: Incumbent, start: Plan, moves: int, kind: _Kind, number: int) -> Plan:
    """Gives the best plan after the opening. Even if it is slower than the start, parts of it may be better."""
    task, progress = incumbent.task, incumbent.task.clock.progress()
    seed = task.settings.seed * 10_000 + number

    def hurry(first: float, last: float) -> float:
        return 1 if incumbent.is_done else (progress() - first) / (last - first)

    search = Search(task.numbered, start, int(kind.room * task.budget_bytes), seed)
    search.cool(int(_OPENING * moves), kind.hot, kind.hot / 2, lambda: hurry(0, _OPENING))
    incumbent.offer(search.best)
    search.start_over(task.budget_bytes)
    search.cool(int((1 - _OPENING) * moves), kind.hot / 2, _COLD, lambda: hurry(_OPENING, 1))
    incumbent.merge(search.best)
    return search.best
