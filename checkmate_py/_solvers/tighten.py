"""Solves the relaxation again and again, each time with cuts where its last solution passed the budget.

Each solution gives a lower bound. It also gives a plan, which a short search brings within the budget.
"""

import contextlib
import math

from .cut_bound import first_cuts
from .ilp.relaxation import Relaxation
from .ilp.sketch import sketch
from .incumbent import CLOSED_GAP, Incumbent
from .local_search import Search
from .numbered import NumberedProblem, Plan
from .precedence import MOST_OPS, Precedence
from .task import Clock, OutOfTime

_LOOSEST, _OF_THE_GAP = 1e-3, 0.1  # a solve may stop this far from its optimum
_LEAST_GAIN, _IDLE_SOLVES = 0.05, 2  # a solve is idle if it closes less than this share of the gap
_MOST_COLUMNS_WITHOUT_DEADLINE = 2500
_NEW_CUTS = _NEW_CROWDED = 2
_REPAIR_MOVES_PER_OP, _REPAIR_HOT, _REPAIR_COLD = 60, 0.05, 0.005


def tighten(incumbent: Incumbent, clock: Clock) -> None:
    """Ends with the time, at the bound, or when further cuts gain little."""
    if len(incumbent.task.numbered.of_op) <= MOST_OPS:
        with contextlib.suppress(OutOfTime):
            _tighten(incumbent, clock)


def _tighten(incumbent: Incumbent, clock: Clock) -> None:
    numbered, budget_bytes = incumbent.task.numbered, incumbent.task.budget_bytes
    precedence = Precedence(numbered, clock)
    cuts, crowded = set(first_cuts(numbered, precedence)), set[int]()
    tolerance, idle, is_first = _LOOSEST, 0, True

    def is_enough(bound: float) -> bool:
        return incumbent.is_closed or incumbent.is_closed_by(bound) or (incumbent.is_given_up and not is_first)

    while idle < _IDLE_SOLVES and not is_enough(0):
        in_order = [op for op in precedence.spine if op in cuts]
        relaxation = Relaxation(numbered, precedence, budget_bytes, in_order, crowded, clock)
        if clock.is_stopped and not is_first and relaxation.program.size > _MOST_COLUMNS_WITHOUT_DEADLINE:
            return
        bound = incumbent.bound
        ending = relaxation.solve(tolerance, incumbent.time * (1 - CLOSED_GAP / 2), is_enough)
        incumbent.offer(bound=ending.bound)
        plan = sketch(relaxation, ending.values) if ending.has_solution and not incumbent.is_done else None
        if plan is None:
            return
        time = incumbent.time
        incumbent.offer(plan)
        if not incumbent.is_done:
            incumbent.offer(_repaired(incumbent, plan))
        gain = incumbent.bound - bound + (time - incumbent.time if time < math.inf else 0)
        gap = incumbent.time - incumbent.bound
        idle, is_first = 0 if gain > _LEAST_GAIN * gap else idle + 1, False
        new_cuts, new_crowded = _worst_places(numbered, plan, budget_bytes, set(precedence.spine), cuts, crowded)
        cuts, crowded = cuts.union(new_cuts), crowded.union(new_crowded)
        finer = max(min(_OF_THE_GAP * gap / (incumbent.bound or 1.0), _LOOSEST), CLOSED_GAP / 4)
        if not (new_cuts or new_crowded or finer < tolerance / 2):
            return
        tolerance = finer


def _repaired(incumbent: Incumbent, plan: Plan) -> Plan:
    """The search stays cold, so as to keep the program's choices."""
    task = incumbent.task
    search = Search(task.numbered, plan, task.budget_bytes, task.settings.seed)
    search.cool(_REPAIR_MOVES_PER_OP * len(task.numbered.of_op), _REPAIR_HOT, _REPAIR_COLD, task.clock.progress())
    return search.best


def _worst_places(
    numbered: NumberedProblem, plan: Plan, budget_bytes: int, spine: set[int], cuts: set[int], crowded: set[int]
) -> tuple[list[int], list[int]]:
    """The ops at which the plan is furthest over the budget, one for a phase: those that can be cuts, and others."""
    worst: dict[bool, dict[int, tuple[int, int]]] = {True: {}, False: {}}
    ran, phase = set[int](), 0
    for k, nbytes in zip(plan, numbered.memory(plan), strict=True):
        op = numbered.variants[k].op
        can_cut = op in spine and op not in ran
        ran.add(op)
        if can_cut and op in cuts:
            phase += 1
        elif nbytes > budget_bytes and (can_cut or op not in crowded):
            worst[can_cut][phase] = max(worst[can_cut].get(phase, (0, op)), (nbytes - budget_bytes, op))

    def leading(places: list[tuple[int, int]], count: int) -> list[int]:
        return [op for excess, op in sorted(places, reverse=True)[:count] if 2 * excess >= max(places)[0]]

    return leading(list(worst[True].values()), _NEW_CUTS), leading(list(worst[False].values()), _NEW_CROWDED)
