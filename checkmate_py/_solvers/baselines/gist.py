"""Gist (Jain et al. 2018), its lossless part: every encoding that applies is used, and nothing is recomputed."""

from ..families import encodings
from ..numbered import NOTHING, NumberedProblem, Plan
from ..plans import Builder, plain_plan, swap_variants, without_unread
from ..task import Outcome, Task, solver


def encoded_plan(numbered: NumberedProblem) -> Plan | None:
    """Like the plain plan, it overwrites nothing that it need not."""
    plain = plain_plan(numbered)
    if not plain:
        return plain
    names = encodings(numbered.problem)
    encoded = {
        value for value, name in enumerate(numbered.problem.values) if name in names and numbered.producers[value]
    }
    chosen = {numbered.variants[k].op: k for k in plain}
    packers, unpackers = _codecs(numbered, encoded, chosen)

    def pick(op: int, wanted: set[int], side: str) -> int:
        options = [k for k in numbered.of_op[op] if wanted.intersection(getattr(numbered.variants[k], side))]
        options = [
            k for k in options if set(numbered.variants[k].outputs) >= set(numbered.variants[chosen[op]].outputs)
        ]
        return min(options, key=lambda k: numbered.variants[k].overwrites != NOTHING, default=chosen[op])

    for op in list(chosen):
        chosen[op] = pick(op, encoded, "inputs")
        # With its indices, pooling needs no input.
        if any(value in unpackers for value in numbered.variants[chosen[op]].inputs):
            chosen[op] = next(
                (k for k in numbered.of_op[op] if numbered.variants[k].family == "shape-only"), chosen[op]
            )
    needed = encoded & {v for k in (*chosen.values(), *unpackers.values()) for v in numbered.variants[k].inputs}
    for op in list(chosen):
        if needed.isdisjoint(numbered.variants[chosen[op]].outputs):
            chosen[op] = pick(op, needed, "outputs")
    return _assemble(numbered, chosen | packers, unpackers) or plain


def _codecs(
    numbered: NumberedProblem, encoded: set[int], required: dict[int, int]
) -> tuple[dict[int, int], dict[int, int]]:
    """The optional ops that make an encoding, by op; and those that remake a value from one, by value."""
    packers, unpackers = {}, {}
    for op, group in enumerate(numbered.of_op):
        variant = numbered.variants[group[0]]
        if op not in required and encoded.intersection(variant.outputs):
            packers[op] = group[0]
        elif op not in required and encoded.intersection(variant.inputs):
            unpackers.update(dict.fromkeys(variant.outputs, group[0]))
    return packers, unpackers


def _assemble(numbered: NumberedProblem, chosen: dict[int, int], unpackers: dict[int, int]) -> Plan | None:
    """A packed value is unpacked after its longest wait."""
    order = [chosen[op] for op in sorted(chosen)]
    touched: dict[int, int] = {}
    longest: dict[int, tuple[int, int]] = {}
    for at, k in enumerate(order):
        variant = numbered.variants[k]
        for value in variant.inputs:
            if value in touched and not numbered.optional[variant.op]:
                longest[value] = max(longest.get(value, (0, 0)), (at - touched[value], at))
        touched.update((value, at) for value in variant.inputs + variant.outputs if value in unpackers)
    builder = Builder(numbered)
    for at, k in enumerate(order):
        for value in numbered.variants[k].inputs:
            waited, due = longest.get(value, (0, -1))
            if due == at and waited > 1 and builder.there.issuperset(numbered.variants[unpackers[value]].inputs):
                builder.run(unpackers[value])
        if not builder.run(k) and not numbered.optional[numbered.variants[k].op]:
            return None
    plan = builder.finish()
    return plan and without_unread(numbered, plan)


@solver("gist", direct=True)
def gist(task: Task) -> Outcome:
    plan = encoded_plan(task.numbered)
    return Outcome(plan and swap_variants(task.numbered, plan), exhausted=True)
