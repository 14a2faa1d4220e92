"""One captured step at one shape, and the graphs and problems that come from it."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from . import _cache
from . import _torch_private as private
from ._capture import Trace, lower
from ._device import backend
from ._errors import InvalidSchedule
from ._extract import build_problem
from ._graph import Graph
from ._problem import Problem
from ._rewrites import FOLD, Form, rewrite
from ._schedule import InputSpec, Schedule
from ._simulator import simulate
from ._variants import split_nodes, use_out_kernels, with_variants

# Profiles taken side by side would spoil each other, and they borrow the global generator.
one_at_a_time = threading.RLock()


@dataclass(frozen=True)
class Case:
    """`graph` is eager's, without variants or rewrites. `folded` is the same step with norms folded, if any are."""

    name: str
    graph: Graph
    folded: Graph | None
    returned: list[Any]
    inputs: tuple[InputSpec, ...]
    weights_digest: str
    trained_bytes: int
    exact: bool
    arena: bool
    _graphs: dict[str, Graph] = field(default_factory=dict)
    _problems: dict[str, Problem] = field(default_factory=dict)

    @staticmethod
    def of(
        name: str,
        trace: Trace,
        arguments: Sequence[Any],
        call: tuple[Any, Any],
        exact: bool = False,
        arena: bool = False,
    ) -> "Case":
        bound = [each.bind(trace.sizes(arguments)) for each in (trace, trace.folded) if each]
        graph, *folded = (
            lower(each, [a if isinstance(a, torch.Tensor) else None for a in arguments]) for each in bound
        )
        backend(graph.device)
        for each in (graph, *folded):
            split_nodes(each)
        specs = tuple(
            InputSpec(f"{part}{private.keystr(path)}", tuple(leaf.shape), str(leaf.dtype).removeprefix("torch."))
            for part, tree in (("args", call[0]), ("kwargs", dict(sorted(call[1].items()))))
            for path, leaf in private.tree_flatten_with_path(tree)[0]
            if isinstance(leaf, torch.Tensor)
        )
        weights = [item for item in arguments if isinstance(item, torch.nn.Parameter)]
        digest = _cache.digest([(list(weight.shape), str(weight.dtype)) for weight in weights])
        trained_bytes = sum(weight.nbytes for weight in weights if weight.requires_grad)
        return Case(
            name, graph, next(iter(folded), None), bound[0].returned, specs, digest, trained_bytes, exact, arena
        )

    def shaped(self, form: Form) -> Graph:
        """The graph in this form, with its variants."""
        key = _cache.digest(dict(form))
        if key not in self._graphs:
            self._graphs[key] = with_variants(rewrite((FOLD in form and self.folded) or self.graph, form), self.exact)
            if self.arena:
                use_out_kernels(self._graphs[key])
        return self._graphs[key]

    def problem(self, form: Form) -> Problem:
        key = _cache.digest(dict(form))
        with one_at_a_time:
            if key not in self._problems:
                self._problems[key] = build_problem(self.shaped(form), self.name)
        return self._problems[key]

    def has_graph_of(self, schedule: Schedule) -> bool:
        ours = (self.graph.fingerprint, self.weights_digest, self.graph.device.type)
        return ours == (schedule.fingerprint, schedule.weights_digest, schedule.device_type)

    def is_covered_by(self, schedule: Schedule) -> bool:
        same_count = len(schedule.inputs) == len(self.inputs)
        return same_count and all(map(InputSpec.covers, schedule.inputs, self.inputs))

    def problem_of(self, schedule: Schedule) -> Problem:
        """Just the schedule's own variants, at these sizes, without times."""
        with one_at_a_time:
            return build_problem(self.shaped(schedule.rewrites), self.name, only=set().union(*schedule.step_lists))

    def holds(self, schedule: Schedule, margin: float) -> bool:
        """Whether the steps are valid and within their budget at these sizes, with this machine's workspaces."""
        problem = self.problem_of(schedule)
        try:
            peak_bytes = max(simulate(problem, steps).peak_bytes for steps in schedule.step_lists)
        except InvalidSchedule:
            return False
        return peak_bytes <= schedule.solution.budget_bytes * (1 - margin)
