"""Finds the schedule for a captured step: one in use, one from the cache, or a new one."""

import logging
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from . import _cache
from . import _torch_private as private
from ._budget import Budget, format_bytes, parse_budget, parse_size
from ._capture import Trace, lower
from ._device import backend
from ._errors import BudgetTooSmall, CheckmateError, InvalidSchedule, brief
from ._extract import build_problem
from ._graph import Graph
from ._problem import Problem, problem_to_data
from ._schedule import InputSpec, Schedule, schedule_from_data, schedule_to_data
from ._simulator import simulate
from ._solvers import Settings, check_settings, eager_cost, solve_with
from ._variants import add_variants

log = logging.getLogger("checkmate_py")

AUTO_MARGIN = 0.1
_OPTIMIZER_COPIES = 2  # Adam's two moments, which it allocates only after the first step

# Profiles taken side by side would spoil each other, and they borrow the global generator.
_one_at_a_time = threading.RLock()


@dataclass(frozen=True)
class Options:
    budget: Budget
    exact: bool
    reserve_bytes: int
    settings: Settings

    @staticmethod
    def read(budget: object, exact: bool, reserve: object, solver_options: dict[str, Any]) -> "Options":
        if not isinstance(exact, bool):
            raise CheckmateError(f"`exact` must be True or False, found {brief(exact)}.")
        return Options(parse_budget(budget), exact, parse_size(reserve, "the reserve"), check_settings(solver_options))


@dataclass(frozen=True)
class Case:
    """One graph at one shape, and what identifies it."""

    name: str
    graph: Graph
    returned: list[Any]
    inputs: tuple[InputSpec, ...]
    weights_digest: str
    trained_bytes: int

    @staticmethod
    def of(name: str, trace: Trace, arguments: Sequence[Any], call: tuple[Any, Any], exact: bool) -> "Case":
        bound = trace.bind(trace.sizes(arguments))
        graph = lower(bound, [item if isinstance(item, torch.Tensor) else None for item in arguments])
        backend(graph.device)
        add_variants(graph, exact)
        specs = tuple(
            InputSpec(f"{part}{private.keystr(path)}", tuple(leaf.shape), str(leaf.dtype).removeprefix("torch."))
            for part, tree in (("args", call[0]), ("kwargs", dict(sorted(call[1].items()))))
            for path, leaf in private.tree_flatten_with_path(tree)[0]
            if isinstance(leaf, torch.Tensor)
        )
        weights = [item for item in arguments if isinstance(item, torch.nn.Parameter)]
        digest = _cache.digest([(list(weight.shape), str(weight.dtype)) for weight in weights])
        return Case(name, graph, bound.returned, specs, digest, sum(w.nbytes for w in weights if w.requires_grad))

    def has_graph_of(self, schedule: Schedule) -> bool:
        ours = (self.graph.fingerprint, self.weights_digest, self.graph.device.type)
        return ours == (schedule.fingerprint, schedule.weights_digest, schedule.device_type)

    def is_covered_by(self, schedule: Schedule) -> bool:
        same_count = len(schedule.inputs) == len(self.inputs)
        return same_count and all(map(InputSpec.covers, schedule.inputs, self.inputs))


def measure(case: Case) -> Problem:
    with _one_at_a_time:
        return build_problem(case.graph, case.name)


def holds(schedule: Schedule, case: Case, margin: float) -> bool:
    """Whether the steps are valid and within their budget at this case's sizes, with this machine's workspaces."""
    with _one_at_a_time:
        problem = build_problem(case.graph, case.name, only=set(schedule.steps))
    try:
        return simulate(problem, schedule.steps).peak_bytes <= schedule.solution.budget_bytes * (1 - margin)
    except InvalidSchedule:
        return False


def make_schedule(case: Case, options: Options) -> Schedule:
    if options.budget.kind == "auto":
        options = replace(options, budget=Budget("bytes", _free_budget(case)))
    with _one_at_a_time, _cache.lock(_cache.digest(case.graph.fingerprint)):
        problem = measure(case)
        key = _cache.digest(_without_times(problem), case.weights_digest, repr(case.inputs), repr(options))
        schedule = None if options.settings.write_model else _cached(key)
        if schedule is None:
            schedule = _solve(case, problem, options)
            _cache.write("schedules", key, schedule_to_data(schedule))
    log.info("%s", schedule)
    return schedule


def _free_budget(case: Case) -> int:
    """Rounded down to five binary digits, so that a small change in free memory still finds the cached schedule."""
    free = backend(case.graph.device).free_bytes() * (1 - AUTO_MARGIN) - _OPTIMIZER_COPIES * case.trained_bytes
    grain = 2 ** max(int(math.log2(max(free, 1))) - 4, 0)
    return max(int(free) // grain * grain, 1)


def _without_times(problem: Problem) -> dict[str, Any]:
    """A schedule stays good when an op is timed again, but not when a size or a workspace changes."""
    data = problem_to_data(problem)
    for op in data["ops"]:
        for variant in op["variants"]:
            del variant["time"]
    return data


def _cached(key: str) -> Schedule | None:
    try:
        return schedule_from_data(_cache.read("schedules", key))
    except CheckmateError:
        return None


def _solve(case: Case, problem: Problem, options: Options) -> Schedule:
    eager, reserve = eager_cost(problem), options.reserve_bytes
    total = options.budget.in_bytes(eager.peak_bytes)
    budget = options.budget if total is None else Budget("bytes", max(total - reserve, 1))
    try:
        solution = solve_with(problem, budget, options.settings)
    except BudgetTooSmall as error:
        if not reserve:
            raise
        smallest = error.smallest + reserve
        note = f"With the reserve of {format_bytes(reserve)}, the budget must be {smallest} bytes. Without it:"
        raise BudgetTooSmall(f"{note} {error}", smallest, error.status) from None
    graph = case.graph
    return Schedule(
        problem, solution, graph.fingerprint, case.weights_digest, graph.device.type, case.inputs, options.exact,
        reserve, eager.peak_bytes, eager.time,
    )  # fmt: skip


class Planner:
    """The schedules of one model. Given `loaded`, it never plans for another graph or a larger shape."""

    def __init__(self, options: Options, loaded: Schedule | None = None) -> None:
        self.options, self.loaded = options, loaded
        self.schedules = [loaded] if loaded else []
        self._loaded_has_matched = False

    def schedule_for(self, case: Case) -> Schedule:
        covering = [s for s in self.schedules if case.has_graph_of(s) and case.is_covered_by(s)]
        self._loaded_has_matched |= bool(covering)
        for schedule in reversed(covering):
            if holds(schedule, case, self.options.settings.margin):
                return schedule
        shapes = ", ".join(map(str, case.inputs))
        if covering:
            log.warning("The schedule does not hold for the inputs %s here. Solving again in its budget.", shapes)
            schedule = self._repair(case, covering[0])
        elif self.loaded:
            self._check_loaded(case, self.loaded)
            log.warning("The inputs %s take other ops than the schedule's. Solving again in its budget.", shapes)
            schedule = self._repair(case, self.loaded)
        else:
            if self.schedules:
                larger = any(map(case.has_graph_of, self.schedules))
                why = "no schedule covers their shapes" if larger else "the graph has changed"
                log.warning("Planning %s anew for the inputs %s: %s.", case.name, shapes, why)
            schedule = make_schedule(case, self.options)
        self.schedules.append(schedule)
        return schedule

    def _repair(self, case: Case, schedule: Schedule) -> Schedule:
        try:
            return make_schedule(case, replace(self.options, budget=Budget("bytes", schedule.budget_bytes)))
        except BudgetTooSmall:
            if self.loaded or self.options.budget.kind != "min":
                raise
        return make_schedule(case, self.options)  # the least memory is higher at this shape

    def _check_loaded(self, case: Case, schedule: Schedule) -> None:
        """Refuse, unless this is the same model on a smaller shape, where a batch of one may take other ops."""
        planned, given = (", ".join(map(str, inputs)) for inputs in (schedule.inputs, case.inputs))
        if schedule.device_type != case.graph.device.type:
            raise CheckmateError(
                f"The schedule was planned for the device type {brief(schedule.device_type)}, and the model runs on "
                f"'{case.graph.device.type}'. Move the model, or plan again on this device."
            )
        same_weights = schedule.weights_digest == case.weights_digest
        if same_weights and not case.is_covered_by(schedule):
            raise CheckmateError(
                f"The schedule covers input shapes up to {planned}, and this call has {given}. "
                "Plan again for the largest shape, or pass a budget instead of a schedule."
            )
        smaller = [spec.shape for spec in schedule.inputs] != [spec.shape for spec in case.inputs]
        if not (same_weights and smaller and self._loaded_has_matched):
            cause = (
                "another mode (train or eval, autocast, frozen layers)" if same_weights else "weights of other shapes"
            )
            raise CheckmateError(
                f"The schedule was planned for another model ({brief(schedule.problem.name)}), or for {cause}: its "
                f"graph is not that of this {case.name}. Plan again for this model, or pass a budget instead."
            )
