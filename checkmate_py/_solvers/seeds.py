"""Plans built directly, without search: keep everything, or keep checkpoints between segments."""

from collections.abc import Callable, Iterator
from itertools import accumulate

import numpy as np

from .index import NOTHING, Choice, Index, Plan

Preference = Callable[[Choice], tuple[float, ...]]
"""Orders an op's variants; ties go to the one listed first."""


def as_listed(choice: Choice) -> tuple[float, ...]:
    return ()


def fastest(choice: Choice) -> tuple[float, ...]:
    return choice.time, choice.extra_bytes


def leanest(choice: Choice) -> tuple[float, ...]:
    return choice.extra_bytes, len(choice.inputs), choice.time


def keep_all(index: Index, prefer: Preference = as_listed) -> Plan | None:
    """The ops in their given order, with nothing dropped. None if that order cannot be run."""
    plan = plain_plan(index)
    return None if plan is None else swap_variants(index, plan, prefer)


def plain_plan(index: Index) -> Plan | None:
    """The given order, with variants that overwrite nothing wherever there is one."""
    for generous in (False, True):
        if (plan := _in_order(index, generous)) is not None:
            return plan
    return None


def _in_order(index: Index, generous: bool) -> Plan | None:
    """`generous` runs every optional op and makes all that it can, for problems whose later ops depend on that."""

    def order(c: int) -> tuple[bool, int]:
        choice = index.choices[c]
        return choice.overwrites != NOTHING, -len(choice.outputs) if generous else 0

    builder = _Builder(index)
    for op, group in enumerate(index.of_op):
        if index.optional[op] and not generous:
            continue
        ready = [c for c in group if all(value in builder.maker for value in index.choices[c].inputs)]
        if not (ready and builder.run(min(ready, key=order))) and not index.optional[op]:
            return None
    return builder.finish()


class _Builder:
    """Appends steps, and first makes again whatever they read that is gone."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.plan: Plan = []
        self.maker: dict[int, int] = {}
        self.there: set[int] = set()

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
            self.there.discard(choice.overwrites)
            self.there.update(choice.outputs)
            for value in choice.outputs:
                self.maker.setdefault(value, self.plan[-1])
            if not pending:
                return True
        return False

    def finish(self) -> Plan | None:
        for value in sorted(self.index.results):
            if value not in self.there and not (self.can_remake(value) and self.run(self.maker[value])):
                return None
        return self.plan if self.index.results <= self.there else None


def swap_variants(index: Index, plan: Plan, prefer: Preference) -> Plan:
    """Give each step the preferred variant among those that read no more and make the same."""
    live, swapped = set(index.results), []
    for c in reversed(plan):
        now = index.choices[c]
        fitting = (
            other
            for other in index.of_op[now.op]
            if (choice := index.choices[other]).outputs == now.outputs
            and choice.overwrites not in live
            and set(choice.inputs) <= set(now.inputs)
        )
        swapped.append(min(fitting, key=lambda other: prefer(index.choices[other])))
        live.difference_update(now.outputs)
        live.update(index.choices[swapped[-1]].inputs)
    return swapped[::-1]


def segmented(index: Index, plain: Plan, counts: list[int]) -> Iterator[Plan]:
    """Checkpointing after Chen et al. (2016), with about each of `counts` segments.

    The steps before the point where most is held are split into segments. What only its own segment reads
    before that point is dropped, and made again when it is next read.
    """
    made = {value: at for at, c in reversed(list(enumerate(plain))) for value in index.choices[c].outputs}
    held = np.array(index.memory(plain)) - [index.choices[c].extra_bytes for c in plain]
    marked = [at for at, c in enumerate(plain) if index.problem.ops[index.choices[c].op].kind == "boundary"]
    turn = marked[-1] if marked else int(held.argmax())
    last_read = {value: at for at, c in enumerate(plain[:turn]) for value in index.choices[c].inputs}
    read_later = {value for c in plain[turn:] for value in index.choices[c].inputs}
    crossing = np.zeros(turn + 1)
    for value, at in last_read.items():
        crossing[made[value] + 1 : at + 1] += index.sizes[value]
    stored = list(accumulate(index.bytes_of(list(read_later & set(index.choices[c].outputs))) for c in plain[:turn]))
    if not stored or not stored[-1]:
        return
    for count in counts:
        for shrinking in (False, True):
            cuts = _cuts(stored, crossing, count, shrinking)
            segment = np.searchsorted(cuts, np.arange(turn + 1), side="right")
            inner = {v for v, at in made.items() if at < turn and segment[at] == segment[last_read.get(v, at)]}
            if (plan := _with_dropped(index, plain, turn, inner)) is not None:
                yield plan


def _cuts(stored: list[int], crossing: np.ndarray, count: int, shrinking: bool) -> list[int]:
    """Near equal shares of what backward reads, at the narrowest places.

    Later segments run backward while more checkpoints are held, so `shrinking` gives them less.
    """
    shares = np.linspace(0, 1, 4 * count + 1)
    marks = np.searchsorted(stored, stored[-1] * (1 - (1 - shares) ** 1.6 if shrinking else shares))
    windows = ((marks[at - 1], marks[at + 1] + 1) for at in range(4, 4 * count, 4))
    return sorted({int(low + crossing[low:high].argmin()) for low, high in windows})


def _with_dropped(index: Index, plain: Plan, turn: int, dropped: set[int]) -> Plan | None:
    builder = _Builder(index)
    for at, c in enumerate(plain):
        if at == turn:
            builder.there -= {value for value in dropped - index.results if builder.can_remake(value)}
        if not builder.run(c):
            return None
    return builder.finish()


def best_seed(index: Index, budget_bytes: int) -> Plan | None:
    """The best of the direct plans, which may still be over the budget."""
    plain = plain_plan(index)
    if not plain:
        return plain
    quick = swap_variants(index, plain, fastest)
    if index.peak(quick) <= budget_bytes:
        return quick
    counts = sorted({round(count) for count in np.geomspace(2, max(2 * len(plain) ** 0.5, 2), 6)})
    plans = [swap_variants(index, plan, leanest) for plan in (plain, *segmented(index, plain, counts))]
    return min(plans, key=lambda plan: index.rank(plan, budget_bytes))
