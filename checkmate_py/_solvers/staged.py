"""What the fixed-order MILPs share: their stages, a warm start, and the solve."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from .._core.errors import CheckmateError
from .._core.problem import Problem
from .families import keep_variants
from .ilp.candidates import Candidate
from .ilp.milp import Milp
from .local_search import Search
from .numbered import NOTHING, NumberedProblem, Plan
from .plans import Preference, as_listed, swap_variants
from .seeds import best_seed, segmented
from .task import Outcome, OutOfTime, Task, in_background

MOST_BINARIES = 60_000

_SMALL_BINARIES, _SMALL_TIME_S = 400, 3.0
_WARM_SHARE = 0.15
_WARM_MOVES_PER_OP = 30_000


@dataclass(frozen=True)
class Stage:
    """The ops that may run again, in order, and then one op's turn."""

    again: list[int]
    op: int
    forced: bool


def make_stages(numbered: NumberedProblem, order: list[int], first: int = 0, most: int = MOST_BINARIES) -> list[Stage]:
    """A stage for each op of `order`. From stage `first` on, ops may run again; if it is not 0, only earlier ones.

    An op is left out where nothing that is still to come could use it, which loses no schedule.
    """
    turn = {op: at for at, op in reversed(list(enumerate(order)))}
    may_repeat = (op for op in dict.fromkeys(order) if numbered.optional[op] or not numbered.once[op])
    repeatable = [op for op in may_repeat if turn[op] < first or not first]
    useful_until = _useful_until(numbered, order, repeatable)
    spans = {op: range(max(turn[op] + 1, first), useful_until[op] + 1) for op in repeatable}
    count = sum(len(numbered.useful[op]) * (1 + len(spans.get(op, ()))) for op in turn)
    if count > most:
        raise TooLarge(
            f"The program for {len(order):,} ops would have {count:,} binary variables, and {most:,} is the most "
            "that can be built and solved. Use the solver 'auto'."
        )
    return [
        Stage([other for other in repeatable if at in spans[other]], op, turn[op] == at and not numbered.optional[op])
        for at, op in enumerate(order)
    ]


class TooLarge(CheckmateError):
    pass


def _useful_until(numbered: NumberedProblem, order: list[int], repeatable: list[int]) -> dict[int, int]:
    reads, makes = (
        {op: {v for k in numbered.useful[op] for v in getattr(numbered.variants[k], side)} for op in order}
        for side in ("inputs", "outputs")
    )
    wanted = {value: at for at, op in enumerate(order) for value in reads[op]}
    wanted |= dict.fromkeys(numbered.results, len(order) - 1)
    until = dict.fromkeys(repeatable, -1)
    changed = True
    while changed:  # more than two passes only where values are packed and unpacked
        changed = False
        for op in reversed(repeatable):
            latest = max((wanted.get(value, -1) for value in makes[op]), default=-1)
            if latest > until[op]:
                until[op], changed = latest, True
                wanted.update((value, max(wanted[value], latest)) for value in reads[op])
    return until


Place = tuple[int, int]
"""A stage, and an op in it."""


def places_of(stages: list[Stage]) -> list[Place]:
    return [(at, op) for at, stage in enumerate(stages) for op in (*stage.again, NOTHING)]


def candidates_at(
    numbered: NumberedProblem, stages: list[Stage], places: list[Place], starts: dict[Place, int]
) -> list[Candidate]:
    """The op NOTHING stands for the stage's own."""
    return [
        Candidate(
            tuple(numbered.useful[stages[at].op if op == NOTHING else op]),
            op == NOTHING and stages[at].forced,
            starts.get((at, op), NOTHING),
        )
        for at, op in places
    ]


def with_variants_of(numbered: NumberedProblem, base: Plan) -> tuple[NumberedProblem, Plan]:
    """A problem with only the plan's variants and their in-place twins as eager has them, and the plan in it."""
    steps = set(numbered.steps(base + swap_variants(numbered, base)))
    problem = keep_variants(numbered.problem, lambda op: [v for v in op.variants if (op.name, v.name) in steps])
    narrow = NumberedProblem(problem, numbered.count_steps)
    return narrow, narrow.adopt(numbered, base)


def in_stage_order(numbered: NumberedProblem, plan: Plan) -> Plan:
    """Sort each run of recomputations into the order of the ops, if that leaves the plan valid."""
    first_run = {numbered.variants[k].op: at for at, k in reversed(list(enumerate(plan)))}
    runs = groupby(enumerate(plan), key=lambda step: first_run[numbered.variants[step[1]].op] < step[0])
    ordered = [k for again, run in runs for k in (sorted if again else list)(k for _, k in run)]
    return ordered if numbered.is_valid(ordered) else plan


def lowest_peak(
    task: Task, numbered: NumberedProblem, base: Plan | None, prefer: Preference = as_listed
) -> Plan | None:
    """The floor of a fixed-order solver: the leanest checkpointed plan in its space."""
    if not base:
        return base
    plans = [
        swap_variants(numbered, in_stage_order(numbered, plan), prefer)
        for plan in (base, *segmented(numbered, base, task.clock))
    ]
    return task.best([task.numbered.adopt(numbered, plan) for plan in plans])


def solve_stages(task: Task, numbered: NumberedProblem, stages: list[Stage]) -> Outcome:
    """Solve the whole MILP over `numbered`, a part of the task's, from a warm start."""
    places, backend = places_of(stages), task.settings.backend
    starts: dict[Place, int] = {}
    plans: list[Plan | None] = []
    exhausted, bound = False, None
    try:
        sparse = _places_near(numbered, stages, _annealed(task, numbered, stages))
        warming = task.clock.share(_WARM_SHARE)
        answer = Milp(numbered, candidates_at(numbered, stages, sparse, {}), task.budget_bytes, task.clock).solve(
            warming, backend
        )
        plans.append(answer.plan)
        starts = dict(zip(sparse, answer.picks, strict=False))
        building = task.clock.stopped() if task.settings.write_model else task.clock
        milp = Milp(numbered, candidates_at(numbered, stages, places, starts), task.budget_bytes, building)
        milp.write(task.settings.write_model)
        answer = milp.solve(task.clock, backend, whole=True)
        plans.append(answer.plan)
        exhausted, bound = answer.finished, answer.bound
    except OutOfTime:
        if task.settings.write_model:
            Milp(numbered, candidates_at(numbered, stages, places, {}), task.budget_bytes).write(
                task.settings.write_model
            )
    return Outcome(task.best([plan and task.numbered.adopt(numbered, plan) for plan in plans]), exhausted, None, bound)


def solve_if_small(task: Task) -> Plan | None:
    """The whole MILP with every variant, where it takes next to no time."""
    numbered, clock = task.numbered, task.clock.within(_SMALL_TIME_S)
    if len(numbered.of_op) > _SMALL_BINARIES:
        return None
    try:
        stages = make_stages(numbered, list(range(len(numbered.of_op))), most=_SMALL_BINARIES)
        milp = Milp(numbered, candidates_at(numbered, stages, places_of(stages), {}), task.budget_bytes, clock)
    except (TooLarge, OutOfTime):
        return None
    return milp.solve(clock, task.settings.backend).plan


def _annealed(task: Task, numbered: NumberedProblem, stages: list[Stage]) -> Plan:
    """Local search with the first runs held in the stages' order."""
    held = NumberedProblem(in_fixed_order(numbered.problem, [stage.op for stage in stages if stage.forced]))
    seed = best_seed(held, task.budget_bytes)
    if not seed:
        return []
    clock = task.clock.share(_WARM_SHARE)
    moves = (task.settings.work or _WARM_MOVES_PER_OP) * len(numbered.of_op)

    def chain(number: int) -> Plan:
        search = Search(held, seed, task.budget_bytes, 2 * task.settings.seed + number)
        search.cool(moves, hot=1.0 + 2 * number, cold=0.01, hurry=clock.progress())
        return search.best

    chains = [in_background(partial(chain, number)) for number in range(2)]
    return min((running.result() for running in chains), key=lambda plan: held.rank(plan, task.budget_bytes))


def in_fixed_order(problem: Problem, order: list[int]) -> Problem:
    """Each op of `order` makes a token that the next one reads. Variants keep their numbers."""
    prefix = "#" * (1 + max(map(len, problem.values), default=0))  # longer than any name in use
    ops, values = list(problem.ops), dict(problem.values)
    for at, op in enumerate(order):
        values[f"{prefix}{at}"] = 0
        reads, makes = (f"{prefix}{at - 1}",) if at else (), (f"{prefix}{at}",)
        variants = (replace(v, inputs=v.inputs + reads, outputs=v.outputs + makes) for v in ops[op].variants)
        ops[op] = replace(ops[op], variants=tuple(variants))
    return replace(problem, ops=tuple(ops), values=values)


def _places_near(numbered: NumberedProblem, stages: list[Stage], plan: Plan) -> list[Place]:
    """Every stage's own op, and the plan's other steps at their own stage and the ones beside it."""
    forced = [at for at, stage in enumerate(stages) if stage.forced] + [len(stages) - 1]
    near, reached = set(), 0
    for k in plan:
        op = numbered.variants[k].op
        if reached + 1 < len(forced) and op == stages[forced[reached]].op:
            reached += 1
        else:
            near |= {(at, op) for at in forced[max(reached - 1, 0) : reached + 2]}
    return [place for place in places_of(stages) if place[1] == NOTHING or place in near]
