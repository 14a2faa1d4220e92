"""One call of a model, captured at one shape, and the graphs and problems that come from it."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import dropwhile
from typing import Any

import torch

from .._capture import Trace, guard_state, lower, note_state
from .._core import disk_cache
from .._core.errors import InvalidSchedule
from .._core.problem import Problem, Step
from .._core.schedule import InputSpec, Schedule
from .._core.simulator import simulate
from .._graph import Graph, Value
from .._measure.extract import build_problem
from .._measure.profile import Profiler
from .._rewrites import FOLD, RELEASE, Rewrites, release, rewrite
from .._solvers import eager_cost
from .._torch import private
from .._torch.device import hardware
from .._variants import split_nodes, use_out_kernels, with_variants
from .outline import same_model

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""The args and kwargs that a model is called with."""


def input_specs(call: Call) -> tuple[InputSpec, ...]:
    return tuple(
        InputSpec(f"{part}{private.keystr(path)}", _shape(leaf), str(leaf.dtype).removeprefix("torch."))
        for part, tree in (("args", call[0]), ("kwargs", dict(sorted(call[1].items()))))
        for path, leaf in private.tree_flatten_with_path(tree)[0]
        if isinstance(leaf, torch.Tensor)
    )


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)


def copied_buffers(graph: Graph, names: Collection[str] | None = None) -> set[Value]:
    """The buffers that are copied if the ops of these names, or else all, run during backward."""
    nodes = (node for node in graph.nodes if node.kind != "backward" and (names is None or node.name in names))
    return {value for node in nodes for value in node.variants[0].reads if value.source in graph.copied}


@dataclass(frozen=True)
class CapturedCall:
    """`graph` is eager's, without variants or rewrites. `folded` is the same step with norms folded, if any are.

    `arguments` are the graphs' inputs, on which their ops are measured.
    """

    name: str
    graph: Graph
    folded: Graph | None
    returned: list[Any]
    inputs: tuple[InputSpec, ...]
    weights_digest: str
    arguments: Sequence[Any]
    exact: bool
    arena: bool
    own: frozenset[int]  # the arguments that are the model's and not the caller's, by number
    may_copy: bool = True  # buffers, so that the ops that read them can run again
    releases: bool = False  # every set of rewrites is taken to include RELEASE
    _graphs: dict[str, Graph] = field(default_factory=dict)
    _problems: dict[str, Problem] = field(default_factory=dict)

    @staticmethod
    def of(
        name: str,
        trace: Trace,
        arguments: Sequence[Any],
        call: Call,
        exact: bool = False,
        arena: bool = False,
    ) -> "CapturedCall":
        bound = [each.bind(each.sizes(arguments)) for each in (trace, trace.folded) if each]
        graph, *folded = (
            lower(each, [a if isinstance(a, torch.Tensor) else None for a in arguments]) for each in bound
        )
        hardware(graph.device)
        for each in (graph, *folded):
            split_nodes(each)
        specs = input_specs(call)
        weights = [item for item in arguments if isinstance(item, torch.nn.Parameter)]
        digest = disk_cache.digest([(list(weight.shape), str(weight.dtype)) for weight in weights])
        inputs = [*arguments, *trace.constants]
        passed = set(map(id, private.tree_leaves(call)))
        own = frozenset(at for at, item in enumerate(arguments) if id(item) not in passed)
        captured = CapturedCall(
            name, graph, next(iter(folded), None), bound[0].returned, specs, digest, inputs, exact, arena, own
        )
        for each in (graph, *folded):
            note_state(each, *captured._weights_and_buffers())
        return captured

    @cached_property
    def profiler(self) -> Profiler:
        identity = disk_cache.digest(self.graph.fingerprint, self.weights_digest, repr(self.inputs))
        return Profiler(self.graph.device, self.arguments, identity)

    @cached_property
    def eager_problem(self) -> Problem:
        """Eager's ops alone, with the sizes that the allocator usually counts."""
        return self._timed(self.graph, estimate=True)

    def _timed(self, graph: Graph, estimate: bool = False, spare_bytes: float = 0) -> Problem:
        try:
            return build_problem(graph, self.name, self.profiler, None, estimate, copied_buffers(graph), spare_bytes)
        finally:
            self.profiler.tidy()

    def rewritten(self, rewrites: Rewrites) -> Graph:
        """The graph with these rewrites, and its variants."""
        key = disk_cache.digest(dict(rewrites))
        if key not in self._graphs:
            self._graphs[key] = with_variants(
                rewrite((FOLD in rewrites and self.folded) or self.graph, rewrites), self.exact
            )
            if self.arena:
                use_out_kernels(self._graphs[key])
            if self.graph.gradients:
                guard_state(self._graphs[key], *self._weights_and_buffers(), self.may_copy)
            if self.releases or RELEASE in rewrites:
                self._graphs[key] = release.apply(self._graphs[key], self._weights_and_buffers()[0])
        return self._graphs[key]

    def releasing(self) -> "CapturedCall":
        twin = replace(self, releases=True, _graphs={}, _problems={})
        vars(twin)["profiler"] = self.profiler
        return twin

    def copy_bytes(self) -> int:
        return sum(self.profiler.rounding.most(value.nbytes) for value in copied_buffers(self.rewritten({})))

    def without_copies(self) -> "CapturedCall":
        return replace(self, may_copy=False, _graphs={}, _problems={})

    def _weights_and_buffers(self) -> tuple[set[int], set[int]]:
        """Any tensor that needs no gradient, and is no weight or input, is a buffer."""
        own = {at: self.arguments[at] for at in self.own}
        weights = {at for at, item in own.items() if isinstance(item, torch.nn.Parameter)}
        return weights, {at for at, item in own.items() if torch.is_tensor(item) and not item.requires_grad} - weights

    def problem(self, rewrites: Rewrites, spare_bytes: float = 0) -> Problem:
        """With `spare_bytes`, it lacks variants that only a tight budget needs: see `build_problem`."""
        key = disk_cache.digest(dict(rewrites), float(spare_bytes))
        if key not in self._problems:
            problem = self._timed(self.rewritten(rewrites), spare_bytes=spare_bytes)
            if self.profiler.rounding.slack:
                problem = replace(problem, eager_peak_bytes=eager_cost(self.eager_problem).peak_bytes)
            self._problems[key] = problem
        return self._problems[key]

    def has_graph_of(self, schedule: Schedule) -> bool:
        ours = (self.graph.fingerprint, self.weights_digest, self.graph.device.type)
        return ours == (schedule.fingerprint, schedule.weights_digest, schedule.device_type)

    def has_model_of(self, schedule: Schedule) -> bool:
        """Whether a schedule for another graph was planned for this model, in this mode."""
        if (self.weights_digest, self.graph.device.type) != (schedule.weights_digest, schedule.device_type):
            return False
        return same_model(self.rewritten(schedule.rewrites).nodes, schedule.problem.ops)

    def is_covered_by(self, schedule: Schedule) -> bool:
        same_count = len(schedule.inputs) == len(self.inputs)
        return same_count and all(map(InputSpec.covers, schedule.inputs, self.inputs))

    def problem_of(self, schedule: Schedule) -> Problem:
        """Just the schedule's own variants, at these sizes, without times."""
        graph, steps = self.rewritten(schedule.rewrites), set().union(*schedule.step_lists)
        pairs = (
            pair for each in schedule.step_lists for pair in dropwhile(lambda s: s[0] != graph.boundary.name, each)
        )
        copied = copied_buffers(graph, {name for name, _ in pairs})
        return build_problem(graph, self.name, self.profiler, only=steps, copied=copied)

    def conforming(self, schedule: Schedule) -> list[Step]:
        """Of a schedule that has been measured, the steps whose outputs come as the trace has them."""
        steps = set().union(*schedule.step_lists)
        variants = (((n.name, v.name), v) for n in self.rewritten(schedule.rewrites).nodes for v in n.variants)
        return [step for step, variant in variants if step in steps and self.profiler.conforms(variant)]

    def repeats_kept(self, schedule: Schedule) -> str:
        """The module of an op that must run once and that the steps run again, or its name. Else an empty string."""
        runs = [Counter(name for name, _ in steps) for steps in schedule.step_lists]
        kept = (node for node in self.rewritten(schedule.rewrites).nodes if node.kept)
        return next((node.module or node.name for node in kept if any(each[node.name] > 1 for each in runs)), "")

    def holds(self, schedule: Schedule, margin: float) -> bool:
        """Whether the steps are valid and within their budget at these sizes, with this machine's workspaces."""
        problem = self.problem_of(schedule)
        try:
            peak_bytes = max(simulate(problem, steps).peak_bytes for steps in schedule.step_lists)
        except InvalidSchedule:
            return False
        return peak_bytes <= schedule.solution.budget_bytes * (1 - margin)
