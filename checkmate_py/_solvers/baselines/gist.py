"""Gist (Jain et al. 2018), its lossless part: every encoding that applies is used, and nothing is recomputed."""

from ..families import encodings
from ..index import NOTHING, Index, Plan
from ..plans import Builder, plain_plan, swap_variants, without_unread
from ..task import Outcome, Task, solver


def encoded_plan(index: Index) -> Plan | None:
    """Like the plain plan, it overwrites nothing that it need not."""
    plain = plain_plan(index)
    if not plain:
        return plain
    names = encodings(index.problem)
    encoded = {value for value, name in enumerate(index.problem.values) if name in names and index.producers[value]}
    chosen = {index.choices[c].op: c for c in plain}
    packers, unpackers = _codecs(index, encoded, chosen)

    def variant(op: int, wanted: set[int], side: str) -> int:
        options = [c for c in index.of_op[op] if wanted.intersection(getattr(index.choices[c], side))]
        options = [c for c in options if set(index.choices[c].outputs) >= set(index.choices[chosen[op]].outputs)]
        return min(options, key=lambda c: index.choices[c].overwrites != NOTHING, default=chosen[op])

    for op in list(chosen):
        chosen[op] = variant(op, encoded, "inputs")
        # With its indices, pooling needs no input.
        if any(value in unpackers for value in index.choices[chosen[op]].inputs):
            chosen[op] = next((c for c in index.of_op[op] if index.choices[c].family == "shape-only"), chosen[op])
    needed = encoded & {v for c in (*chosen.values(), *unpackers.values()) for v in index.choices[c].inputs}
    for op in list(chosen):
        if needed.isdisjoint(index.choices[chosen[op]].outputs):
            chosen[op] = variant(op, needed, "outputs")
    return _assemble(index, chosen | packers, unpackers) or plain


def _codecs(index: Index, encoded: set[int], required: dict[int, int]) -> tuple[dict[int, int], dict[int, int]]:
    """The optional ops that make an encoding, by op; and those that remake a value from one, by value."""
    packers, unpackers = {}, {}
    for op, group in enumerate(index.of_op):
        choice = index.choices[group[0]]
        if op not in required and encoded.intersection(choice.outputs):
            packers[op] = group[0]
        elif op not in required and encoded.intersection(choice.inputs):
            unpackers.update(dict.fromkeys(choice.outputs, group[0]))
    return packers, unpackers


def _assemble(index: Index, chosen: dict[int, int], unpackers: dict[int, int]) -> Plan | None:
    """A packed value is unpacked after its longest wait."""
    order = [chosen[op] for op in sorted(chosen)]
    touched: dict[int, int] = {}
    longest: dict[int, tuple[int, int]] = {}
    for at, c in enumerate(order):
        choice = index.choices[c]
        for value in choice.inputs:
            if value in touched and not index.optional[choice.op]:
                longest[value] = max(longest.get(value, (0, 0)), (at - touched[value], at))
        touched.update((value, at) for value in choice.inputs + choice.outputs if value in unpackers)
    builder = Builder(index)
    for at, c in enumerate(order):
        for value in index.choices[c].inputs:
            waited, due = longest.get(value, (0, -1))
            if due == at and waited > 1 and builder.there.issuperset(index.choices[unpackers[value]].inputs):
                builder.run(unpackers[value])
        if not builder.run(c) and not index.optional[index.choices[c].op]:
            return None
    plan = builder.finish()
    return plan and without_unread(index, plan)


@solver("gist", direct=True)
def gist(task: Task) -> Outcome:
    plan = encoded_plan(task.index)
    return Outcome(plan and swap_variants(task.index, plan), exhausted=True)
