"""A graph that serves many shapes, and what steps need of memory at each of them."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._core.errors import InvalidSchedule
from .._core.problem import Op, Problem, Step, Variant
from .._core.simulator import buffers_of
from .._execute import Program
from .._graph import Graph, GraphVariant, Node
from .._graph.sizes import Binding, Formulas
from .._measure.extract import build_problem
from .._measure.profile import Profiler
from .._measure.samples import makers_for
from .._measure.workspaces import Cost, Kind, Workspaces
from .._rewrites import Rewrites
from .._torch.device import hardware
from .captured import CapturedCall, copied_buffers

Steps = tuple[Step, ...]

_MOST_PLANS = 32  # whose programs are kept


class SizedGraph:
    """The graph of `captured` with these rewrites. Its sizes are those of `formulas`, and it holds no tensor."""

    def __init__(self, captured: CapturedCall, rewrites: Rewrites, formulas: Formulas) -> None:
        self.graph = graph = captured.rewritten(rewrites)
        self.name, self.eager, self.folded = captured.name, captured.graph, captured.folded
        self.returned, self.formulas = captured.returned, formulas
        self.variants = {(node.name, v.name): (node, v) for node in graph.nodes for v in node.variants}
        values = {value.name: value for node in graph.nodes for value in node.variants[0].outputs}
        self.numbers = {name: at for at, name in enumerate(values)}
        counted = (v.nbytes if v.layout and v.layout.device == graph.device else 0 for v in values.values())
        self.places, self.place_of_value = np.unique([formulas.place(size) for size in counted], return_inverse=True)
        self.outside = graph.output_bytes, graph.outside_loss_bytes, {v: v.nbytes for v in copied_buffers(graph)}
        self.rounding = hardware(graph.device).rounding()
        ops = (Op(n.name, tuple(map(_wiring, n.variants)), n.once, n.optional) for n in graph.nodes)
        self.wiring = Problem("", dict.fromkeys(values, 0), tuple(v.name for v in graph.results), tuple(ops))
        self.kinds: dict[Step, Kind] = {}
        self._timelines: dict[Steps, _Timeline | None] = {}
        self._programs: dict[tuple[Steps, frozenset[Step]], Program] = {}
        self._parts: dict[frozenset[Step], Graph] = {}

    def timeline(self, steps: Steps) -> "_Timeline | None":
        """None if the steps are not valid in this graph."""
        if steps not in self._timelines:
            try:
                _keep(self._timelines, steps, _Timeline(self, steps))
            except InvalidSchedule:
                _keep(self._timelines, steps, None)
        return self._timelines[steps]

    def program(self, steps: Steps, conforming: frozenset[Step]) -> Program:
        if (steps, conforming) not in self._programs:
            _keep(self._programs, (steps, conforming), Program(self.graph, steps, conforming))
        return self._programs[steps, conforming]

    def part_for(self, steps: frozenset[Step]) -> Graph:
        """The ops that it takes to measure these steps. Those of one kind are run once."""
        if steps not in self._parts:
            firsts = {self.kinds[step]: found for step, found in reversed(self.variants.items()) if step in steps}
            makers = {id(v) for node, variant in firsts.values() for v in makers_for(self.graph, node, [variant])}
            names = {name for name, _ in steps}
            nodes = [n for n in self.graph.nodes if n.name in names or not makers.isdisjoint(map(id, n.variants))]
            _keep(self._parts, steps, replace(self.graph, nodes=nodes, releases=()))
        return self._parts[steps]


def _wiring(variant: GraphVariant) -> Variant:
    inputs, outputs = (tuple(value.name for value in values) for values in (variant.inputs, variant.outputs))
    overwritten = variant.overwrites.name if variant.overwrites else None
    return Variant(variant.name, inputs, outputs, 0.0, 0, overwritten, variant.family)


def _keep(table: dict[Any, Any], key: Any, item: Any) -> None:
    table[key] = item
    if len(table) > _MOST_PLANS:
        del table[next(iter(table))]


class _Timeline:
    """The simulator's account of some steps, in arrays that need only a shape's sizes."""

    def __init__(self, sized: SizedGraph, steps: Steps) -> None:
        graph, buffers = sized.graph, buffers_of(sized.wiring, steps)
        runs = [sized.variants[step] for step in steps]
        self.turn = next(at for at, (node, _) in enumerate(runs) if node is graph.boundary)
        self.values = np.array([sized.numbers[buffer.value] for buffer in buffers])
        self.starts = np.array([buffer.first_step for buffer in buffers])
        self.ends = np.array([buffer.last_step + 1 for buffer in buffers])
        self.in_place = [at for at, (_, variant) in enumerate(runs) if variant.overwrites]
        self.overwritten = [sized.numbers[variant.overwrites.name] for _, variant in runs if variant.overwrites]
        self.copied = copied_buffers(graph, {name for name, _ in steps[self.turn :]})
        counts = Counter(name for name, _ in steps)
        self.repeats_kept = any(node.kept and counts[node.name] > 1 for node, _ in runs)
        self.members: dict[Kind, list[Step]] = {}
        for step, (_, variant) in dict(zip(steps, runs, strict=True)).items():
            if step not in sized.kinds:
                sized.kinds[step] = Kind.of(variant, graph.device)
            self.members.setdefault(sized.kinds[step], []).append(step)
        numbers = {kind: at for at, kind in enumerate(self.members)}
        self.kinds = np.array([numbers[sized.kinds[step]] for step in steps])


class Shape:
    """A sized graph at the sizes of one call. `arguments` are the graph's inputs, on which its ops are measured."""

    def __init__(self, sized: SizedGraph, binding: Binding, arguments: Sequence[Any], known: Workspaces) -> None:
        self.sized, self.bind, self._arguments, self._known = sized, binding, arguments, known
        padded = [sized.rounding.most(binding.numbers[place]) for place in sized.places.tolist()]
        self.value_bytes = np.array(padded, np.int64)[sized.place_of_value]
        self.output_bytes, self.outside_loss_bytes, self._buffer_bytes = binding(sized.outside)
        self.measurer: Profiler | None = None  # one that knows this shape already
        self._costs: dict[Kind, Cost | None] = {}

    def fits(self, steps: Steps, limit_bytes: int) -> bool:
        """Nothing is measured for steps whose tensors alone are too many."""
        timeline = self.sized.timeline(steps)
        if timeline is None or self.tensor_bytes(steps).max() > limit_bytes or not self.measure(steps):
            return False
        return bool(self.memory_bytes(steps).max() <= limit_bytes)

    def tensor_bytes(self, steps: Steps) -> np.ndarray:
        """At each step, without workspaces."""
        timeline = self._timeline(steps)
        sizes, changes = self.value_bytes[timeline.values], np.zeros(len(steps) + 1, np.int64)
        np.add.at(changes, timeline.starts, sizes)
        np.subtract.at(changes, timeline.ends, sizes)
        held = np.cumsum(changes[:-1])
        held[timeline.in_place] -= self.value_bytes[timeline.overwritten]
        return held

    def kept_bytes(self, steps: Steps) -> int:
        """Between forward and backward."""
        return int(self.tensor_bytes(steps)[self._timeline(steps).turn])

    def memory_bytes(self, steps: Steps) -> np.ndarray:
        """At each of steps that have been measured."""
        timeline = self._timeline(steps)
        workspaces = np.array([self.workspace_bytes(members[0]) for members in timeline.members.values()])
        return self.tensor_bytes(steps) + workspaces[timeline.kinds] + self.copy_bytes(steps)

    def copy_bytes(self, steps: Steps) -> int:
        return sum(self.sized.rounding.most(self._buffer_bytes[value]) for value in self._timeline(steps).copied)

    def workspace_bytes(self, step: Step) -> int | None:
        """None if it is not known without measuring."""
        cost = self._cost(step) if step in self.sized.kinds else None
        return cost and cost.workspace_bytes + self._tangent_bytes(step)

    def program(self, steps: Steps, is_unchecked: bool) -> Program:
        """If it `is_unchecked`, outputs that were measured to have the trace's layouts are taken as they come."""
        members = self._timeline(steps).members if is_unchecked else {}
        conforming = (each for kind, each in members.items() if (cost := self._costs[kind]) and cost.conforms)
        return self.sized.program(steps, frozenset[Step]().union(*conforming)).at(self.bind)

    def profiler(self) -> Profiler:
        """What it measures stays off the disk, which could never hold all shapes."""
        profiler = Profiler(self.sized.graph.device, self._arguments, "")
        profiler.remembers = False
        return profiler

    def measure(self, steps: Steps) -> bool:
        """Learns the workspaces that cannot be bounded. False if a step fails on these inputs."""
        members = self._timeline(steps).members
        missing = {k: each for k, each in members.items() if self._cost(each[0]) is None}
        # An op may read notes that one of another layer has left, and only measuring that one shows their size.
        wanted = frozenset(step for kind, each in missing.items() for step in (each[:1] if kind.is_steady else each))
        for graph in (self.sized.part_for(wanted), self.sized.graph) if wanted else ():
            self._measure(self.bind(graph), wanted)  # an op that fails on noise needs all that leads up to it
            if all(self._costs[kind] for kind in missing):
                break
        for kind, each in members.items():
            if (cost := self._costs[kind]) and cost.output_bytes:
                for step in each:
                    self.value_bytes[self._numbers(self.sized.variants[step][1].outputs)] = cost.output_bytes
        return all(self._costs[kind] for kind in members)

    def _measure(self, graph: Graph, steps: Collection[Step]) -> None:
        profiler = self.measurer or self.profiler()
        problem = build_problem(graph, self.sized.name, profiler, only=steps)
        nodes: dict[str, Node] = {node.name: node for node in graph.nodes}
        for name, found in ((op.name, variant) for op in problem.ops for variant in op.variants):
            step = name, found.name
            if self._costs[kind := self.sized.kinds[step]] is None:
                variant = next(v for v in nodes[name].variants if v.name == found.name)
                real = tuple(problem.values.get(output, 0) for output in found.outputs)
                is_as_traced = not any(value in profiler.real_layouts for value in variant.outputs)
                workspace_bytes = found.workspace - self._tangent_bytes(step)
                cost = Cost(workspace_bytes, () if is_as_traced else real, profiler.conforms(variant))
                self._known.note(kind, self.bind, cost)
                self._costs[kind] = cost

    def _cost(self, step: Step) -> Cost | None:
        if (kind := self.sized.kinds[step]) not in self._costs:
            self._costs[kind] = self._known.find(kind, self.bind, self._op_bytes(step))
        return self._costs[kind]

    def _tangent_bytes(self, step: Step) -> int:
        """The boundary's workspace has room for copies of the incoming gradients, which are known at any shape."""
        node, variant = self.sized.variants[step]
        return self._bytes_of(variant.outputs) if node is self.sized.graph.boundary else 0

    def _op_bytes(self, step: Step) -> int:
        variant = self.sized.variants[step][1]
        return self._bytes_of((*variant.inputs, *variant.outputs))

    def _bytes_of(self, values: Iterable[Any]) -> int:
        return sum(self.value_bytes.item(number) for number in self._numbers(values))

    def _numbers(self, values: Iterable[Any]) -> list[int]:
        return [self.sized.numbers[value.name] for value in values]

    def _timeline(self, steps: Steps) -> _Timeline:
        timeline = self.sized.timeline(steps)
        assert timeline is not None
        return timeline
