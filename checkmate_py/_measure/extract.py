"""From a graph and its measurements to the torch-free Problem."""

import contextlib
import math
from collections.abc import Collection
from dataclasses import replace

from .._core.errors import OpTooLarge
from .._core.names import describe_op
from .._core.problem import Op, Problem, Step, Variant
from .._core.progress import phase
from .._graph import Graph, GraphVariant, Node, Value
from .._rewrites.fusion import compile_kernels
from .._torch.device import hardware
from .measurements import Measurement
from .profile import CLEAR_WIN, Profiler

_SMALL_WORKSPACE = 1 / 8  # of the largest value
_LARGE_BYTES = 2**23  # with no value this large, every variant is quick to measure
# Room for a scalar loss and its gradient, which a caller makes outside the model.
_SCALARS, _SCALAR_BYTES = 2, 8


def build_problem(
    graph: Graph, name: str, profiler: Profiler, only: Collection[Step] | None = None, estimate: bool = False,
    copied: Collection[Value] = (), spare_bytes: float = 0,
) -> Problem:  # fmt: skip
    """With `only`, just those variants are measured, and for memory alone: enough to check a schedule.

    A budget must hold whatever blocks the allocator has cached, so sizes are padded with the most that it can add.
    For an `estimate` they are the likely ones, and an op that is too large to measure is taken to cost nothing more.
    Copies of the buffers in `copied` take their room throughout.

    A workspace of `spare_bytes` is taken to be no burden on the budget, and no variant is measured just to avoid it.
    If that is infinite, neither are the optional ops, which only save memory.
    """
    compile_kernels(graph, only)
    builder = _Builder(graph, profiler, only is None, estimate, spare_bytes)
    builder.standing_bytes += sum(map(builder.size, copied))
    ops, nodes = [], _required(graph) if spare_bytes == math.inf else graph.nodes
    showing = phase("Profiling", len(nodes), "ops") if only is None else contextlib.nullcontext()
    with profiler.measuring(), showing as shown:
        for node in nodes:
            variants = [
                variant
                for variant in node.variants
                if (not variant.spare if only is None else (node.name, variant.name) in only)
            ]
            costed = builder.with_costs(node, variants) if variants else ()
            if only is None and node.follows:
                costed = tuple(replace(v, inputs=(*v.inputs, *(token.name for token in node.follows))) for v in costed)
            once = node.once or (node.kept and only is None)
            op = Op(node.name, costed, once, node.optional, node.kind, node.module, node.line)
            if only is None and not costed and not node.optional:
                raise OpTooLarge(
                    f"{describe_op(op)} does not fit in the device's memory even on its own. Use a smaller batch, or "
                    "free some memory."
                )
            if costed or not node.optional:
                ops.append(op)
            if shown:
                shown.update()
    values = {value.name: builder.size(value) for node in nodes for value in node.variants[0].outputs}
    results = tuple(value.name for value in graph.results)
    return Problem(name, values, results, tuple(ops), hardware(graph.device).name())


def _required(graph: Graph) -> list[Node]:
    """The nodes that must run, with the variants that need no other."""
    nodes = [node for node in graph.nodes if not node.optional]
    made = {value for node in nodes for value in node.variants[0].outputs}
    usable = ([variant for variant in node.variants if made.issuperset(variant.inputs)] for node in nodes)
    return [
        n if len(some) == len(n.variants) else replace(n, variants=some) for n, some in zip(nodes, usable, strict=True)
    ]


class _Builder:
    def __init__(self, graph: Graph, profiler: Profiler, timed: bool, estimate: bool, spare_bytes: float) -> None:
        self.graph, self.profiler, self.timed, self.estimate = graph, profiler, timed, estimate
        self.counted = profiler.rounding.least if estimate else profiler.rounding.most
        self.standing_bytes = _SCALARS * self.counted(_SCALAR_BYTES)
        self.largest_bytes = max(
            (value.nbytes for node in graph.nodes for value in node.variants[0].outputs), default=0
        )
        self.small_bytes = max(_SMALL_WORKSPACE * self.largest_bytes, spare_bytes)

    def size(self, value: Value) -> int:
        layout = self.profiler.real_layouts.get(value, value.layout)
        return self.counted(layout.nbytes) if layout and layout.device == self.graph.device else 0

    def with_costs(self, node: Node, variants: list[GraphVariant]) -> tuple[Variant, ...]:
        if node is self.graph.boundary:
            # An incoming gradient with other strides than the trace's is copied.
            twice = 2 * sum(map(self.size, variants[0].outputs))
            measured: list[Measurement | None] = [Measurement(twice, twice)]
        else:
            variants = self._worth_measuring(node, variants)
            measured = self.profiler.measure(self.graph, node, variants, self.timed)
        if self.estimate:
            measured = [m or Measurement() for m in measured]
        found = [self._with_cost(variant, m) for variant, m in zip(variants, measured, strict=True) if m is not None]
        return tuple(_without_noise(each, found[0]) for each in found)

    def _worth_measuring(self, node: Node, variants: list[GraphVariant]) -> list[GraphVariant]:
        """Variants that only bound the workspace are left out where another needs next to none."""
        usual = [variant for variant in variants if not variant.frugal]
        if self.small_bytes == math.inf and usual:
            return usual
        if not self.timed or len(usual) == len(variants) or self.largest_bytes < _LARGE_BYTES:
            return variants
        found = zip(usual, self.profiler.measure(self.graph, node, usual), strict=True)
        small = any(m and self._with_cost(v, m).workspace <= self.small_bytes for v, m in found)
        return usual if small else variants

    def _with_cost(self, variant: GraphVariant, measurement: Measurement) -> Variant:
        new_bytes = sum(map(self.size, variant.outputs)) - (self.size(variant.overwrites) if variant.overwrites else 0)
        workspace = max((measurement.peak_bytes if self.estimate else measurement.padded_bytes) - new_bytes, 0)
        workspace += self.standing_bytes
        if variant.generator_state is not None:
            workspace += self.size(variant.generator_state)  # a replay sets the present state aside
        inputs, outputs = (tuple(value.name for value in values) for values in (variant.inputs, variant.outputs))
        overwrites = variant.overwrites.name if variant.overwrites else None
        return Variant(variant.name, inputs, outputs, measurement.time_s or 0.0, workspace, overwrites, variant.family)


def _without_noise(variant: Variant, eager: Variant) -> Variant:
    if eager.time * (1 - CLEAR_WIN) < variant.time < eager.time:
        return replace(variant, time=eager.time)
    return variant
