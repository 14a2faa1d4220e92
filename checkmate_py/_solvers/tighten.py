"""Solves the relaxation again and again, each time with cuts where its last solution passed the budget.

Each solution gives a lower bound. It also gives a plan, which a short search brings within the budget.
"""

import contextlib
import math
from dataclasses import replace

from .cut_bound import first_cuts
from .ilp.relaxation import Relaxation
from .ilp.sketch import sketch
from .incumbent import CLOSED_GAP, Incumbent
from .local_search import Search
from .numbered import NumberedProblem, Plan
from .plans import plain_plan, turn_of
from .precedence import MOST_OPS, Precedence
from .staged import in_fixed_order
from .task import Clock, OutOfTime

_LOOSEST, _OF_THE_GAP = 5e-4, 0.1  # a solve may stop this far from its optimum
# A solve is idle if it closes less than this share of the gap. So many may be in a row, for this share of the time.
_LEAST_GAIN, _IDLE_SOLVES, _IDLE_SHARE = 0.05, 3, 0.2
_FIRST_SHARE = 0.6
_LEAST_BETTER = 5e-6  # than the best plan, for a solution to be sought
_MOST_COLUMNS_WITHOUT_DEADLINE = 1500  # after the first solve
_NEW_CUTS = _NEW_CROWDED = 2
_REPAIRS, _REPAIR_MOVES_PER_OP, _REPAIR_HOT, _REPAIR_COLD = 3, 60, 0.05, 0.005


def tighten(incumbent: Incumbent, clock: Clock) -> None:
    """Raises the bound, and improves the plan. Ends with the time, at the bound, or when further cuts gain little."""
    numbered = incumbent.task.numbered
    if len(numbered.of_op) <= MOST_OPS:
        with contextlib.suppress(OutOfTime):
            _tighten(incumbent, numbered, clock, _FIRST_SHARE)


def tighten_in_order(incumbent: Incumbent, clock: Clock) -> None:
    """With the first runs in their given order, and none of backward run again.

    That leaves the relaxation fewer ways around its cuts, so its plans come closer to fitting. Its bound is none on
    the problem.
    """
    numbered = incumbent.task.numbered
    if len(numbered.of_op) > MOST_OPS or incumbent.is_done or not (plain := plain_plan(numbered)):
        return
    problem = in_fixed_order(numbered.problem, [op for op, optional in enumerate(numbered.optional) if not optional])
    turn = numbered.variants[plain[turn_of(numbered, plain)]].op
    ops = tuple(replace(op, once=True) if at > turn and not op.optional else op for at, op in enumerate(problem.ops))
    with contextlib.suppress(OutOfTime):
        _tighten(incumbent, NumberedProblem(replace(problem, ops=ops)), clock, _IDLE_SHARE)


def _tighten(incumbent: Incumbent, space: NumberedProblem, clock: Clock, first_share: float) -> None:
    """`space` is the task's problem, or a narrower one with the same variants."""
    budget_bytes, idle_s, turn = incumbent.task.budget_bytes, _IDLE_SHARE * clock.left_s(), clock.share(first_share)
    precedence = Precedence(space, turn)
    cuts, crowded = set(first_cuts(space, precedence)), set[int]()
    bound, tolerance, idle, is_first = incumbent.bound, _LOOSEST, 0, True

    def is_enough(reached: float) -> bool:
        return incumbent.is_closed or incumbent.is_closed_by(reached) or (incumbent.is_given_up and not is_first)

    while idle < _IDLE_SOLVES and not is_enough(bound):
        in_order = [op for op in precedence.spine if op in cuts]
        relaxation = Relaxation(space, precedence, budget_bytes, in_order, crowded, turn)
        if clock.is_stopped and not is_first and relaxation.program.size > _MOST_COLUMNS_WITHOUT_DEADLINE:
            return
        ending = relaxation.solve(tolerance, incumbent.time * (1 - _LEAST_BETTER), is_enough)
        gain, bound, time = max(ending.bound - bound, 0), max(ending.bound, bound), incumbent.time
        if space is incumbent.task.numbered:
            incumbent.offer(bound=bound)
        if not ending.has_solution or incumbent.is_done or (plan := sketch(relaxation, ending.values)) is None:
            return
        _repair(incumbent, plan)
        gain, gap = gain + (time - incumbent.time if time < math.inf else 0), incumbent.time - bound
        idle, turn = (0, clock.within(idle_s)) if is_first or gain > _LEAST_GAIN * gap else (idle + 1, turn)
        new_cuts, new_crowded = _worst_places(space, plan, budget_bytes, set(precedence.spine), cuts, crowded)
        cuts, crowded = cuts.union(new_cuts), crowded.union(new_crowded)
        finer = max(min(_OF_THE_GAP * gap / (bound or 1.0), _LOOSEST), CLOSED_GAP / 4)
        if not (new_cuts or new_crowded or finer < tolerance / 2):
            return
        tolerance, is_first = finer, False


def _repair(incumbent: Incumbent, plan: Plan) -> None:
    """The search stays cold, so as to keep the program's choices."""
    task, progress = incumbent.task, incumbent.task.clock.progress()
    incumbent.offer(plan)
    search = Search(task.numbered, plan, task.budget_bytes, task.settings.seed)
    moves = _REPAIR_MOVES_PER_OP * len(task.numbered.of_op)
    for _ in range(_REPAIRS):
        search.cool(moves, _REPAIR_HOT, _REPAIR_COLD, hurry=lambda: 1 if incumbent.is_done else progress())
        if search.best_peak <= task.budget_bytes:
            break
    incumbent.merge(search.best)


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
