"""Tools that build and tidy plans without searching."""

from collections.abc import Callable, Iterable
from itertools import accumulate

from .index import NOTHING, Choice, Index, Plan

Preference = Callable[[Choice], tuple[float, ...]]
"""Orders an op's variants; ties go to the one listed first."""


def as_listed(choice: Choice) -> tuple[float, ...]:
    return ()


def fastest(choice: Choice) -> tuple[float, ...]:
    return choice.time, choice.extra_bytes


def leanest(choice: Choice) -> tuple[float, ...]:
    return choice.extra_bytes, len(choice.inputs), choice.time


def most_steps(index: Index) -> int:
    """No solver builds a longer plan: it would be too slow to want."""
    return max(10 * len(index.of_op), 20_000)


class Builder:
    """Appends steps, and first makes again whatever they read that is gone."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.plan: Plan = []
        self.maker: dict[int, int] = {}
        self.there: set[int] = set()
        self.ran: set[int] = set()

    def can_remake(self, value: int) -> bool:
        return value in self.maker and not self.index.once[self.index.choices[self.maker[value]].op]

    def run(self, c: int) -> bool:
        pending = [c]
        for _ in range(8 * len(self.index.choices)):  # overwrites can undo each other for ever
            choice = self.index.choices[pending[-1]]
            gone = next((value for value in choice.inputs if value not in self.there), None)
            if gone is not None:
                if not self.can_remake(gone):
                    return False
                pending.append(self.maker[gone])
                continue
            self.plan.append(pending.pop())
            self.ran.add(choice.op)
            self.there.discard(choice.overwrites)
            self.there.update(choice.outputs)
            for value in choice.outputs:
                self.maker.setdefault(value, self.plan[-1])
            if not pending:
                return True
        return False

    def drop(self, values: Iterable[int]) -> None:
        self.there -= {value for value in values if self.can_remake(value) and value not in self.index.results}

    def finish(self) -> Plan | None:
        for value in sorted(self.index.results):
            if value not in self.there and not (self.can_remake(value) and self.run(self.maker[value])):
                return None
        return self.plan if self.index.results <= self.there else None


def plain_plan(index: Index) -> Plan | None:
    """The given order with nothing dropped, and with variants that overwrite nothing wherever there is one."""
    for generous in (False, True):
        if (plan := _in_order(index, generous)) is not None:
            return without_unread(index, plan)
    return None


def _in_order(index: Index, generous: bool) -> Plan | None:
    """`generous` runs every optional op and makes all that it can, for problems whose later ops depend on that."""

    def order(c: int) -> tuple[bool, int]:
        choice = index.choices[c]
        return choice.overwrites != NOTHING, -len(choice.outputs) if generous else 0

    builder = Builder(index)
    for op, group in enumerate(index.of_op):
        if index.optional[op] and not generous:
            continue
        ready = [c for c in group if all(value in builder.maker for value in index.choices[c].inputs)]
        if not (ready and builder.run(min(ready, key=order))) and not index.optional[op]:
            return None
    return builder.finish()


def keep_all(index: Index, prefer: Preference = as_listed) -> Plan | None:
    """Eager's plan. None if the given order cannot be run."""
    plan = plain_plan(index)
    return None if plan is None else swap_variants(index, plan, prefer)


def swap_variants(index: Index, plan: Plan, prefer: Preference = as_listed) -> Plan:
    """Give each step the preferred variant among those that read no more and make the same."""
    live, swapped = set(index.results), []
    twins: dict[int, list[int]] = {}
    for c in reversed(plan):
        now = index.choices[c]
        if c not in twins:
            alike = (
                other
                for other in index.of_op[now.op]
                if index.choices[other].outputs == now.outputs and set(index.choices[other].inputs) <= set(now.inputs)
            )
            twins[c] = sorted(alike, key=lambda other: prefer(index.choices[other]))
        swapped.append(next(other for other in twins[c] if index.choices[other].overwrites not in live))
        live.difference_update(now.outputs)
        live.update(index.choices[swapped[-1]].inputs)
    return swapped[::-1]


def without_unread(index: Index, plan: Plan) -> Plan:
    """Drop the later runs of ops, and the optional ops, whose outputs nothing reads."""
    first_run = {index.choices[c].op: at for at, c in reversed(list(enumerate(plan)))}
    live, kept = set(index.results), []
    for at in reversed(range(len(plan))):
        choice = index.choices[plan[at]]
        if (first_run[choice.op] == at and not index.optional[choice.op]) or not live.isdisjoint(choice.outputs):
            live.difference_update(choice.outputs)
            live.update(choice.inputs)
            kept.append(plan[at])
    return kept[::-1]


def realize(index: Index, wanted: Iterable[int]) -> Plan | None:
    """A valid plan from steps that may repeat a `once` op or do needless work, with eager's variants."""
    builder = Builder(index)
    for c in wanted:
        op = index.choices[c].op
        if not (index.once[op] and op in builder.ran) and not builder.run(c):
            return None
    plan = builder.finish()
    return None if plan is None else swap_variants(index, without_unread(index, plan))


def turn_of(index: Index, plain: Plan) -> int:
    """Where backward begins: at the boundary if the problem marks one, and else where most values wait."""
    marked = [at for at, c in enumerate(plain) if index.problem.ops[index.choices[c].op].kind == "boundary"]
    if marked or not plain:
        return marked[-1] if marked else 0
    # They are counted, not weighed: a gradient or two can outweigh the last layers' activations.
    made = {value: at for at, c in reversed(list(enumerate(plain))) for value in index.choices[c].outputs}
    last_read = {value: at for at, c in enumerate(plain) for value in index.choices[c].inputs}
    change = [0] * (len(plain) + 1)
    for value, at in last_read.items():
        if value not in index.results:
            change[made[value] + 1] += 1
            change[at + 1] -= 1
    waiting = list(accumulate(change[:-1]))
    return waiting.index(max(waiting))
