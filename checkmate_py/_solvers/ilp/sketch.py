"""Turns a solution of the relaxation into a valid plan, which may pass the budget between the cuts."""

from collections import defaultdict
from collections.abc import Sequence

import networkx as nx

from ..numbered import NOTHING, NumberedProblem, Plan
from ..plans import Builder, without_unread
from .relaxation import Relaxation


def sketch(relaxation: Relaxation, solution: Sequence[float]) -> Plan | None:
    """First runs come in the ops' order, and the others when they are needed. None if that cannot be run."""
    numbered, builder = relaxation.numbered, Builder(relaxation.numbered)
    wished: Plan = []
    for phase in relaxation.phases:
        runs, held, cut = (
            [key for key, column in columns.items() if solution[column] > 0.5]
            for columns in (phase.runs, phase.held, phase.cut)
        )
        runs = _in_order(numbered, runs, builder, set(held))
        # Only the whole plan shows where an input may be overwritten.
        wish_of = {_harmless(numbered, k): k for k in runs + cut}
        steps, last = ([_harmless(numbered, k) for k in part] for part in (runs, cut))
        builder.maker.update((value, k) for k in reversed(steps) for value in numbered.variants[k].outputs)
        if not all(map(builder.run, steps)):
            return None
        for value in held:
            if value not in builder.there and builder.can_remake(value) and not builder.run(builder.maker[value]):
                return None
        builder.drop(builder.there.difference(held, relaxation.tiny))
        if not all(map(builder.run, last)):
            return None
        for k in last:
            builder.maker.update(dict.fromkeys(numbered.variants[k].outputs, k))
        wished += [wish_of.get(k, k) for k in builder.plan[len(wished) :]]
    if (plan := builder.finish()) is None:
        return None
    plan = without_unread(numbered, _as_wished(numbered, plan, wished + plan[len(wished) :]))
    return plan if numbered.is_valid(plan) else None


def _in_order(numbered: NumberedProblem, runs: Plan, builder: Builder, held: set[int]) -> Plan:
    """A phase's steps. Each follows those that make its inputs and, if it can, those that read what it overwrites."""

    def is_due(k: int) -> bool:
        variant = numbered.variants[k]
        if numbered.optional[variant.op]:
            return not held.isdisjoint(variant.outputs)
        return variant.op not in builder.ran

    ranked = sorted(runs, key=lambda k: not is_due(k))
    maker = {value: k for k in reversed(runs) for value in numbered.variants[k].outputs if value not in builder.there}
    readers: dict[int, Plan] = defaultdict(list)
    waits_for = nx.DiGraph([(NOTHING, k) for k in ranked])
    for k in runs:
        inputs = numbered.variants[k].inputs
        makers = (maker[value] for value in inputs if value in maker)
        waits_for.add_edges_from((k, other) for other in sorted(makers, key=lambda other: not is_due(other)))
        for value in inputs:
            readers[value].append(k)
    for k in runs:
        for reader in readers[numbered.variants[k].overwrites]:
            if not nx.has_path(waits_for, reader, k):
                waits_for.add_edge(k, reader)
    return list(nx.dfs_postorder_nodes(waits_for, NOTHING))[:-1] if runs else []


def _harmless(numbered: NumberedProblem, k: int) -> int:
    """The variant that is most like `k` and overwrites nothing, or `k` if there is none."""
    now = numbered.variants[k]
    if now.overwrites == NOTHING:
        return k
    twins = (
        (twin.workspace > now.workspace, twin.time, other)
        for other in numbered.useful[now.op]
        if (twin := numbered.variants[other]).overwrites == NOTHING
        and twin.outputs == now.outputs
        and set(twin.inputs) == set(now.inputs)
    )
    return min(twins, default=(k,))[-1]


def _as_wished(numbered: NumberedProblem, plan: Plan, wished: Plan) -> Plan:
    live, steps = set(numbered.results), []
    for k, wish in zip(reversed(plan), reversed(wished), strict=True):
        steps.append(k if numbered.variants[wish].overwrites in live else wish)
        live.difference_update(numbered.variants[k].outputs)
        live.update(numbered.variants[k].inputs)
    return steps[::-1]
