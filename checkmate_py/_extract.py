"""From a graph and its measurements to the torch-free Problem."""

from collections.abc import Collection
from dataclasses import replace

from ._device import backend
from ._errors import OpTooLarge
from ._graph import Call, Graph, Node, Value
from ._problem import Op, Problem, Step, Variant
from ._profile import CLEAR_WIN, Measurement, Profiler
from ._progress import progress_bar

_SMALL_WORKSPACE = 1 / 8  # of the largest value
_LARGE_BYTES = 2**23  # with no value this large, every call is quick to measure
# Room for a scalar loss and its gradient, which a caller makes outside the model.
_SCALARS, _SCALAR_BYTES = 2, 8


def build_problem(
    graph: Graph, name: str, profiler: Profiler, only: Collection[Step] | None = None, estimate: bool = False
) -> Problem:
    """With `only`, just those variants are measured, and for memory alone: enough to check a schedule.

    A budget must hold whatever blocks the allocator has cached, so sizes are padded with the most that it can add.
    For an `estimate` they are the likely ones, and an op that is too large to measure is taken to cost nothing more.
    """
    builder = _Builder(graph, profiler, only is None, estimate)
    ops = []
    with progress_bar("Profiling", len(graph.nodes), "ops") as bar:
        for node in graph.nodes:
            calls = [
                call for call in node.calls if (not call.spare if only is None else (node.name, call.name) in only)
            ]
            variants = builder.variants(node, calls) if calls else ()
            if only is None and not variants and not node.optional:
                raise OpTooLarge(
                    f"{node.name}{f' in {node.module}' if node.module else ''} does not fit in the device's memory "
                    "even on its own. Use a smaller batch, or free some memory."
                )
            if variants or not node.optional:
                ops.append(Op(node.name, variants, node.once, node.optional, node.kind, node.module))
            bar.update()
    values = {value.name: builder.size(value) for node in graph.nodes for value in node.calls[0].outputs}
    results = tuple(value.name for value in graph.results)
    return Problem(name, values, results, tuple(ops), backend(graph.device).name())


class _Builder:
    def __init__(self, graph: Graph, profiler: Profiler, timed: bool, estimate: bool) -> None:
        self.graph, self.profiler, self.timed, self.estimate = graph, profiler, timed, estimate
        self.counted = profiler.rounding.least if estimate else profiler.rounding.most
        self.largest_bytes = max((value.nbytes for node in graph.nodes for value in node.calls[0].outputs), default=0)

    def size(self, value: Value) -> int:
        layout = self.profiler.real_layouts.get(value, value.layout)
        return self.counted(layout.nbytes) if layout and layout.device == self.graph.device else 0

    def variants(self, node: Node, calls: list[Call]) -> tuple[Variant, ...]:
        if node is self.graph.boundary:
            # An incoming gradient with other strides than the trace's is copied.
            twice = 2 * sum(map(self.size, calls[0].outputs))
            measured: list[Measurement | None] = [Measurement(twice, twice)]
        else:
            calls = self._worth_measuring(node, calls)
            measured = self.profiler.measure(self.graph, node, calls, self.timed)
        if self.estimate:
            measured = [m or Measurement() for m in measured]
        found = [self._variant(call, m) for call, m in zip(calls, measured, strict=True) if m is not None]
        return tuple(_without_noise(variant, found[0]) for variant in found)

    def _worth_measuring(self, node: Node, calls: list[Call]) -> list[Call]:
        """Calls that only bound the workspace are left out where another needs next to none."""
        usual = [call for call in calls if not call.frugal]
        if not self.timed or len(usual) == len(calls) or self.largest_bytes < _LARGE_BYTES:
            return calls
        found = zip(usual, self.profiler.measure(self.graph, node, usual), strict=True)
        small = any(m and self._variant(c, m).workspace <= _SMALL_WORKSPACE * self.largest_bytes for c, m in found)
        return usual if small else calls

    def _variant(self, call: Call, measurement: Measurement) -> Variant:
        new_bytes = sum(map(self.size, call.outputs)) - (self.size(call.overwrites) if call.overwrites else 0)
        workspace = max((measurement.peak_bytes if self.estimate else measurement.padded_bytes) - new_bytes, 0)
        workspace += _SCALARS * self.counted(_SCALAR_BYTES)
        if call.generator_state is not None:
            workspace += self.size(call.generator_state)  # a replay sets the present state aside
        inputs, outputs = (tuple(value.name for value in values) for values in (call.inputs, call.outputs))
        overwrites = call.overwrites.name if call.overwrites else None
        return Variant(call.name, inputs, outputs, measurement.time_s or 0.0, workspace, overwrites, call.family)


def _without_noise(variant: Variant, eager: Variant) -> Variant:
    if eager.time * (1 - CLEAR_WIN) < variant.time < eager.time:
        return replace(variant, time=eager.time)
    return variant
