"""Keeps planning from allocating the wide values, such as logits, that slices exist to avoid."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from .._core.budget import Budget
from .._core.problem import Problem
from .._graph import Graph, Value
from .._measure.profile import least_bytes
from .._measure.samples import usual_variant
from .._rewrites import SLICES, Rewrites, is_sliced
from .._rewrites.slicing import runs_in_slices, slice_bytes
from .captured import CapturedCall

_LEAST_ROOM_BYTES = 2**24
_SPARE_SHARE = 1 / 32  # of the budget
_OVER_THE_LEAST = 2  # times what no schedule can go below: room for larger slices, which are faster


@contextlib.contextmanager
def limited_room(captured: CapturedCall, lean: Rewrites, budget: Budget) -> Iterator[None]:
    """Inside, the profiler runs no variant that is too large for any schedule within the budget."""
    if is_sliced(lean):
        graph = captured.rewritten(lean)
        least = max(sum(value.nbytes for value in graph.results), largest_op_bytes(graph))
        captured.profiler.room_bytes = max(given_bytes(captured, budget), _OVER_THE_LEAST * least, _LEAST_ROOM_BYTES)
    try:
        yield
    finally:
        captured.profiler.room_bytes = math.inf


def spare_bytes(captured: CapturedCall, budget: Budget, reserve_bytes: int) -> float:
    """A workspace that is no burden on this budget. If eager's step fits with room to spare, any is."""
    eager_bytes, given = _tensors_peak_bytes(captured.graph), max(given_bytes(captured, budget) - reserve_bytes, 0)
    return math.inf if given >= eager_bytes + largest_op_bytes(captured.graph) else given * _SPARE_SHARE


def given_bytes(captured: CapturedCall, budget: Budget) -> int:
    """About what the budget will come to, before anything is measured. Zero if it is to be as low as can be."""
    return 0 if budget.kind == "low" else budget.in_bytes(_tensors_peak_bytes(captured.graph)) or 0


def unsliced_bytes(graph: Graph, family: str) -> int:
    """The most that the wide values of one such sliced region would hold together, if they were whole."""
    firsts = (node.variants[0] for node in graph.nodes)
    return max((slice_bytes(variant, 1) for variant in firsts if variant.family == family), default=0)


def eager_problem(captured: CapturedCall, rewrites: Rewrites, rewritten: Problem) -> Problem:
    """Eager's ops that had no room to be measured get their time from the sliced regions, which do the same work.

    They share what is left of that time after the ops that were measured. An op that the slices repeat counts twice.
    """
    problem = captured.eager_problem
    unmeasured = {n.name for n in captured.graph.nodes if least_bytes(n.variants[0]) > captured.profiler.room_bytes}
    if not unmeasured:
        return problem
    sites = {site for name in SLICES for site in rewrites.get(name, ())}
    runs = runs_in_slices(captured.graph, sites) | Counter(unmeasured)
    sliced_s = sum(min(v.time for v in op.variants) for op in rewritten.ops if op.variants[0].family in SLICES)
    measured_s = sum(runs[op.name] * op.variants[0].time for op in problem.ops if op.name not in unmeasured)
    each_s = max(sliced_s - measured_s, 0) / sum(runs[name] for name in unmeasured)
    ops = (
        replace(op, variants=tuple(replace(v, time=each_s) for v in op.variants)) if op.name in unmeasured else op
        for op in problem.ops
    )
    return replace(problem, ops=tuple(ops))


def largest_op_bytes(graph: Graph) -> int:
    return max(least_bytes(usual_variant(node)) for node in graph.nodes)


def _tensors_peak_bytes(graph: Graph) -> int:
    """Eager's peak without workspaces."""
    last: dict[Value, int] = {}
    changes = [0] * (len(graph.nodes) + 1)
    for at, node in enumerate(graph.nodes):
        variant = node.variants[0]
        changes[at] = sum(value.nbytes for value in variant.outputs)
        last.update(dict.fromkeys((*variant.inputs, *variant.outputs), at))
    for value in last.keys() - set(graph.results):
        changes[last[value] + 1] -= value.nbytes
    return max(accumulate(changes))
