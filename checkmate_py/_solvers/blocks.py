"""Repeated blocks: a deep model's plan, put together from its blocks' plans.

The graph is cut once, at its articulation points and between forward and backward. For each distinct block, local
search finds the fastest way to hold no more than so many bytes from its forward to its backward. Blocks that repeat
share those answers, so the work grows with the kinds of block and not with the depth. One price for a byte then
picks an answer for each block.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from .._core.problem import Op, Problem, Variant
from .chain import Group, linearize
from .local_search import Search
from .numbered import NOTHING, NumberedProblem, Plan
from .plans import fastest, swap_variants
from .task import Task

_LEVELS = (0.8, 0.6, 0.45, 0.3, 0.15, 0.05, 0.0)
_MOVES_PER_OP = 150
_LARGEST_BLOCK = 400
_NEGLIGIBLE = 1e-4  # a block that stores less than this share of the budget is left as it is
_BISECTIONS = 10


@dataclass(frozen=True)
class _BlockPlan:
    """Its steps are numbers in the block's own list of variants."""

    stored_bytes: int
    time: float
    forward: Plan
    backward: Plan


class _Block:
    """A group as a problem of its own. A `wait` step with a huge workspace stands for the rest of the model."""

    def __init__(self, numbered: NumberedProblem, group: Group, extra_ops: list[int], read_outside: set[int]) -> None:
        self.numbered, self.group = numbered, group
        steps = group.forward + group.backward
        self.ops = list(dict.fromkeys([*(numbered.variants[k].op for k in steps), *extra_ops]))
        made = {v for op in self.ops for k in numbered.of_op[op] for v in numbered.variants[k].outputs}
        self.given = list(dict.fromkeys(v for k in steps for v in numbered.variants[k].inputs if v not in made))
        known = made.union(self.given)
        self.variants = [
            k for op in self.ops for k in numbered.of_op[op] if known.issuperset(numbered.variants[k].inputs)
        ]
        touched = (v for k in self.variants for v in numbered.variants[k].inputs + numbered.variants[k].outputs)
        self.number = {value: at for at, value in enumerate(dict.fromkeys(touched))}
        self.shared = read_outside.intersection(known)
        early = {v for k in group.forward for v in numbered.variants[k].inputs + numbered.variants[k].outputs}
        self.early = early | {
            v for k in self.variants for v in numbered.variants[k].outputs if numbered.variants[k].op in extra_ops
        }

    def signature(self) -> Any:
        """Equal for blocks that can share answers. Times are left out: measured ones never quite agree."""
        numbered, number, place = self.numbered, self.number, {op: at for at, op in enumerate(self.ops)}
        variants = tuple(
            (place[v.op], numbered.once[v.op], len(v.inputs), *map(number.get, (*v.inputs, *v.outputs, v.overwrites)))
            for v in map(numbered.variants.__getitem__, self.variants)
        )
        values = tuple((numbered.sizes[value], value in self.shared) for value in number)
        return variants, values, tuple(tuple(self.local(part)) for part in (self.group.forward, self.group.backward))

    def local(self, plan: Plan) -> Plan:
        position = {k: at for at, k in enumerate(self.variants)}
        return [position[k] for k in plan]

    def _problem(self, wait_bytes: int) -> Problem:
        numbered, given = self.numbered, set(self.given)

        def names(values: Any) -> tuple[str, ...]:
            return tuple(map(str, values))

        variants: dict[int, list[Variant]] = defaultdict(list)
        for k in self.variants:
            v = numbered.variants[k]
            old = None if v.overwrites == NOTHING else str(v.overwrites)
            variants[v.op].append(Variant(str(k), names(v.inputs), names(v.outputs), v.time, 0, old))
        ops = [replace(numbered.problem.ops[op], variants=tuple(listed)) for op, listed in variants.items()]
        start = Variant("", (), names(given & self.early), 0)
        wait = Variant("", names(self.shared & self.early), names(given - self.early), 0, wait_bytes)
        ops += [Op("", (start,), once=True), Op("", (wait,), once=True)]
        # What others read is held whatever this block does, and what backward makes is not stored.
        counted = {v for v in self.number if v not in self.shared and v not in given}
        sizes = {str(value): numbered.sizes[value] if value in counted else 0 for value in self.number}
        ended = {numbered.variants[k].overwrites for k in self.group.forward + self.group.backward}
        return Problem("", sizes, names(self.shared - ended), tuple(ops))

    def answers(self, task: Task) -> list[_BlockPlan]:
        wait_bytes = 4 * self.numbered.bytes_of(set(self.number)) + 1
        local = NumberedProblem(self._problem(wait_bytes))
        start, wait = len(self.variants), len(self.variants) + 1
        plan = swap_variants(
            local, [start, *self.local(self.group.forward), wait, *self.local(self.group.backward)], fastest
        )

        def answer(plan: Plan) -> _BlockPlan:
            steps = [k for k in plan if k != start]
            turn = steps.index(wait)
            return _BlockPlan(local.peak(plan) - wait_bytes, local.time(plan), steps[:turn], steps[turn + 1 :])

        found = [answer(plan)]
        if found[0].stored_bytes <= _NEGLIGIBLE * task.budget_bytes or len(self.ops) > _LARGEST_BLOCK:
            return found
        for level in _LEVELS:
            limit = int(level * found[0].stored_bytes)
            if found[-1].stored_bytes > limit:
                task.clock.check()
                search = Search(local, plan, wait_bytes + limit, task.settings.seed)
                search.price_excess((found[0].time or 1.0) / found[0].stored_bytes)
                search.cool(_MOVES_PER_OP * len(self.ops), hot=0.3, cold=0.01, hurry=lambda: 0)
                plan = search.best
                found.append(answer(plan))
        return found


def blocks_of(numbered: NumberedProblem) -> list[_Block]:
    chain = linearize(numbered)
    if chain is None:
        return []
    home: dict[int, int] = {}
    readers: dict[int, set[int]] = {}
    for at, group in enumerate(chain.groups):
        for k in group.forward + group.backward:
            home.update(dict.fromkeys(numbered.variants[k].outputs, at))
            for value in numbered.variants[k].inputs:
                readers.setdefault(value, set()).add(at)
    extra_ops: list[list[int]] = [[] for _ in chain.groups]
    planned = {numbered.variants[k].op for group in chain.groups for k in group.forward + group.backward}
    for op, group_of_op in enumerate(numbered.of_op):
        variant = numbered.variants[group_of_op[0]]
        if op not in planned and variant.inputs and variant.inputs[0] in home:
            extra_ops[home[variant.inputs[0]]].append(op)
            home.update((value, home[variant.inputs[0]]) for value in variant.outputs if value not in home)
    blocks = []
    for at, group in enumerate(chain.groups):
        touched = {
            v
            for k in group.forward + group.backward
            for v in numbered.variants[k].inputs + numbered.variants[k].outputs
        }
        forward_inputs = {v for k in group.forward for v in numbered.variants[k].inputs if home[v] != at}
        outside = {v for v in touched if v in numbered.results or any(other != at for other in readers.get(v, ()))}
        blocks.append(_Block(numbered, group, extra_ops[at], outside | forward_inputs))
    return blocks


def plan_by_blocks(task: Task) -> Plan | None:
    """None if the graph does not fall into blocks that repeat."""
    numbered, blocks = task.numbered, blocks_of(task.numbered)
    signatures = [block.signature() for block in blocks]
    distinct = dict(zip(signatures, blocks, strict=True))
    if 2 * sum(len(block.ops) for block in distinct.values()) > len(numbered.of_op) or not blocks:
        return None
    solved = {signature: block.answers(task) for signature, block in distinct.items()}
    answers = [solved[signature] for signature in signatures]

    # Give up bytes in the order of their price. Among equals the early blocks go first: theirs are held longest.
    moves = sorted((price, at, number) for at, found in enumerate(answers) for price, number in _hull(found))

    def assemble(count: int) -> Plan:
        picks = [found[0] for found in answers]
        for _, at, number in moves[:count]:
            picks[at] = answers[at][number]
        pairs = list(zip(blocks, picks, strict=True))
        plan = [block.variants[k] for block, pick in pairs for k in pick.forward]
        return plan + [block.variants[k] for block, pick in reversed(pairs) for k in pick.backward]

    plans: list[Plan | None] = []
    low, high = 0, len(moves)
    while low <= high and len(plans) < _BISECTIONS:
        middle = (low + high) // 2
        plans.append(plan if numbered.is_valid(plan := assemble(middle)) else None)
        low, high = (low, middle - 1) if task.fits(plans[-1]) else (middle + 1, high)
    return task.best(plans)


def _hull(answers: list[_BlockPlan]) -> list[tuple[float, int]]:
    """The answers on the lower convex hull after the first, each with the time that it pays for a byte."""
    hull, now = [], answers[0]
    while smaller := [
        ((other.time - now.time) / (now.stored_bytes - other.stored_bytes), number)
        for number, other in enumerate(answers)
        if other.stored_bytes < now.stored_bytes
    ]:
        hull.append(min(smaller))
        now = answers[hull[-1][1]]
    return hull
