"""Tools that build and tidy plans without searching."""

from collections.abc import Callable, Iterable
from itertools import accumulate

from .numbered import NOTHING, NumberedProblem, NumberedVariant, Plan, remembered

Preference = Callable[[NumberedVariant], tuple[float, ...]]
"""Orders an op's variants; ties go to the one listed first."""


def as_listed(variant: NumberedVariant) -> tuple[float, ...]:
    return ()


def fastest(variant: NumberedVariant) -> tuple[float, ...]:
    return variant.time, variant.extra_bytes


def leanest(variant: NumberedVariant) -> tuple[float, ...]:
    return variant.extra_bytes, len(variant.inputs), variant.time


def most_steps(numbered: NumberedProblem) -> int:
    """No solver builds a longer plan: it would be too slow to want."""
    return max(10 * len(numbered.of_op), 20_000)


class Builder:
    """Appends steps, and first makes again whatever they read that is gone."""

    def __init__(self, numbered: NumberedProblem) -> None:
        self.numbered = numbered
        self.plan: Plan = []
        self.maker: dict[int, int] = {}
        self.there: set[int] = set()
        self.ran: set[int] = set()

    def can_remake(self, value: int) -> bool:
        return value in self.maker and not self.numbered.once[self.numbered.variants[self.maker[value]].op]

    def run(self, k: int) -> bool:
        pending, variants, there = [k], self.numbered.variants, self.there
        for _ in range(8 * len(variants)):  # overwrites can undo each other for ever
            variant = variants[pending[-1]]
            if not there.issuperset(variant.inputs):
                gone = next(value for value in variant.inputs if value not in there)
                if not self.can_remake(gone):
                    return False
                pending.append(self.maker[gone])
                continue
            self.plan.append(pending.pop())
            self.ran.add(variant.op)
            there.discard(variant.overwrites)
            for value in variant.outputs:
                there.add(value)
                self.maker.setdefault(value, self.plan[-1])
            if not pending:
                return True
        return False

    def drop(self, values: Iterable[int]) -> None:
        self.there -= {value for value in values if self.can_remake(value) and value not in self.numbered.results}

    def finish(self) -> Plan | None:
        for value in sorted(self.numbered.results):
            if value not in self.there and not (self.can_remake(value) and self.run(self.maker[value])):
                return None
        return self.plan if self.numbered.results <= self.there else None


@remembered
def plain_plan(numbered: NumberedProblem) -> Plan | None:
    """The given order with nothing dropped, and with variants that overwrite nothing wherever there is one."""
    for generous in (False, True):
        if (plan := _in_order(numbered, generous)) is not None:
            return without_unread(numbered, plan)
    return None


def _in_order(numbered: NumberedProblem, generous: bool) -> Plan | None:
    """`generous` runs every optional op and makes all that it can, for problems whose later ops depend on that."""

    def order(k: int) -> tuple[bool, int]:
        variant = numbered.variants[k]
        return variant.overwrites != NOTHING, -len(variant.outputs) if generous else 0

    builder = Builder(numbered)
    for op, group in enumerate(numbered.of_op):
        if numbered.optional[op] and not generous:
            continue
        ready = [k for k in group if all(map(builder.maker.__contains__, numbered.variants[k].inputs))]
        if len(ready) > 1:
            ready.sort(key=order)
        if not (ready and builder.run(ready[0])) and not numbered.optional[op]:
            return None
    return builder.finish()


def keep_all(numbered: NumberedProblem, prefer: Preference = as_listed) -> Plan | None:
    """Eager's plan. None if the given order cannot be run."""
    plan = plain_plan(numbered)
    return None if plan is None else swap_variants(numbered, plan, prefer)


def swap_variants(numbered: NumberedProblem, plan: Plan, prefer: Preference = as_listed) -> Plan:
    """Give each step the preferred variant among those that read no more and make the same."""
    live, swapped, variants, twins = set(numbered.results), [], numbered.variants, _twins(numbered, prefer)
    for k in reversed(plan):
        if len(numbered.of_op[variants[k].op]) > 1:
            k = next(other for other in twins[k] if variants[other].overwrites not in live)
        swapped.append(k)
        live.difference_update(variants[k].outputs)
        live.update(variants[k].inputs)
    return swapped[::-1]


class _Twins(dict[int, list[int]]):
    """For a variant, those that read no more and make the same, with the preferred first."""

    def __init__(self, numbered: NumberedProblem, prefer: Preference) -> None:
        self._variants, self._of_op, self._prefer = numbered.variants, numbered.of_op, prefer

    def __missing__(self, k: int) -> list[int]:
        variants, outputs, inputs = self._variants, self._variants[k].outputs, set(self._variants[k].inputs)
        alike = [
            other
            for other in self._of_op[variants[k].op]
            if variants[other].outputs == outputs and inputs.issuperset(variants[other].inputs)
        ]
        return self.setdefault(k, sorted(alike, key=lambda other: self._prefer(variants[other])))


@remembered
def _twins(numbered: NumberedProblem, prefer: Preference) -> _Twins:
    return _Twins(numbered, prefer)


def without_unread(numbered: NumberedProblem, plan: Plan) -> Plan:
    """Drop the later runs of ops, and the optional ops, whose outputs nothing reads."""
    first_run = {numbered.variants[k].op: at for at, k in reversed(list(enumerate(plan)))}
    live, kept = set(numbered.results), []
    for at in reversed(range(len(plan))):
        variant = numbered.variants[plan[at]]
        if (first_run[variant.op] == at and not numbered.optional[variant.op]) or not live.isdisjoint(variant.outputs):
            live.difference_update(variant.outputs)
            live.update(variant.inputs)
            kept.append(plan[at])
    return kept[::-1]


def realize(numbered: NumberedProblem, wanted: Iterable[int]) -> Plan | None:
    """A valid plan from steps that may repeat a `once` op or do needless work, with eager's variants."""
    builder = Builder(numbered)
    for k in wanted:
        op = numbered.variants[k].op
        if not (numbered.once[op] and op in builder.ran) and not builder.run(k):
            return None
    plan = builder.finish()
    return None if plan is None else swap_variants(numbered, without_unread(numbered, plan))


def turn_of(numbered: NumberedProblem, plain: Plan) -> int:
    """Where backward begins: at the boundary if the problem marks one, and else where most values wait."""
    marked = [at for at, k in enumerate(plain) if numbered.problem.ops[numbered.variants[k].op].kind == "boundary"]
    if marked or not plain:
        return marked[-1] if marked else 0
    # They are counted, not weighed: a gradient or two can outweigh the last layers' activations.
    made = {value: at for at, k in reversed(list(enumerate(plain))) for value in numbered.variants[k].outputs}
    last_read = {value: at for at, k in enumerate(plain) for value in numbered.variants[k].inputs}
    change = [0] * (len(plain) + 1)
    for value, at in last_read.items():
        if value not in numbered.results:
            change[made[value] + 1] += 1
            change[at + 1] -= 1
    waiting = list(accumulate(change[:-1]))
    return waiting.index(max(waiting))
