"""Solves for a live step."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from .._core import disk_cache
from .._core.budget import Budget
from .._core.errors import BudgetTooSmall, CheckmateError
from .._core.fields import Fields
from .._core.origin import Origin
from .._core.problem import Problem, Step
from .._core.schedule import LIVE, InputSpec, Schedule
from .._core.simulator import simulate
from .._core.solution import FEASIBLE, INFEASIBLE, NOT_FOUND, Solution, solution_from_data, solution_to_data
from .._live import LiveStep, Room
from .._measure.profile import machine
from .._rewrites import RELEASE
from .._solvers import Unsolved, could_fit, is_own, leanest_steps, one_time_limit, solve_with, warn_if_fallback
from .allowance import Allowance
from .guide import Guide
from .once import solved_once
from .options import Options
from .planner import free_budget
from .refusal import live_refusal
from .search import Eager

log = logging.getLogger("checkmate_py")

_FLOOR_SHARE = 1 / 4  # of the work, for the solver's own search for a floor. If it finds no schedule, `Floor` follows


@dataclass
class LiveCall:
    """One recorded call of a model. `weights` are its parameters."""

    step: LiveStep
    inputs: tuple[InputSpec, ...]
    weights: Sequence[torch.Tensor]
    device: torch.device

    @cached_property
    def weights_digest(self) -> str:
        return disk_cache.digest([(list(weight.shape), str(weight.dtype)) for weight in self.weights])

    @cached_property
    def eager(self) -> Eager:
        return Eager.of_problem(self.step.eager())

    def releasing(self) -> "LiveCall":
        return replace(self, step=self.step.with_releases(True))

    def problem(self, room: Room) -> Problem:
        return replace(self.step.whole(room), eager_peak_bytes=self.eager.peak_bytes)

    def as_schedule(self, problem: Problem, solution: Solution, options: Options) -> Schedule:
        return Schedule.of(problem, solution, self.origin(problem, options))

    def origin(self, problem: Problem, options: Options) -> Origin:
        wiring = [(op.name, op.variants[0].inputs) for op in problem.ops]
        return Origin(
            disk_cache.digest(wiring), self.weights_digest, self.device.type, self.inputs, True,
            options.reserve_bytes, self.eager.peak_bytes, self.eager.time_s, eager_memory=self.eager.memory,
            capture=LIVE, rewrites={RELEASE: ("all",)} if self.step.releases else {},
        )  # fmt: skip


def first_schedule(call: LiveCall, options: Options) -> Schedule:
    """A whole solve."""
    with one_time_limit(options.settings):
        try:
            return _solved(call, options)
        except BudgetTooSmall as error:
            if not may_grow(call, options.budget, error.smallest):
                raise
            return Floor(call, options).schedule(error.smallest)


def solved_within(
    call: LiveCall, options: Options, allowance: Allowance, solve: Callable[[LiveCall, Options], Schedule]
) -> Schedule:
    call = call.releasing() if allowance.prefers_release else call
    return allowance.plan(options, call.step.output_bytes, partial(solve, call))


def may_grow(call: LiveCall, budget: Budget, smallest_bytes: int) -> bool:
    """A share of 100% or more may, by the copies that replays read and that eager does without."""
    is_whole = budget.kind == "share" and budget.amount >= 1
    return budget.kind == "min" or (is_whole and smallest_bytes <= call.eager.peak_bytes + call.step.copied_bytes)


def _solved(call: LiveCall, options: Options) -> Schedule:
    budget, settings = options.budget, options.settings
    if budget.kind == "auto":
        budget = Budget("bytes", free_budget(call.device, call.weights))
    total = budget.in_bytes(call.eager.peak_bytes)
    floor = Floor(call, options)
    total = floor.budget_bytes if total is None else total
    budget_bytes = max(total - options.reserve_bytes, 1)
    problem = call.problem(room_in(total, options))
    if not could_fit(problem, usable_bytes(total, options)):
        raise floor.refusal(total, INFEASIBLE)
    shape = [(op.name, op.once, v.inputs, v.outputs, v.workspace) for op in problem.ops for v in op.variants]
    identity = machine(call.device), shape, dict(problem.values), budget_bytes

    def solve() -> Any:
        start = floor.steps if budget.kind == "min" else ()
        if start and is_own(settings):  # asked again, it need not find these steps
            return solution_to_data(solution_of(problem, start, budget_bytes, settings.solver))
        brief = replace(settings, floor_s=settings.floor_s * _FLOOR_SHARE, wants_bound=settings.is_patient)
        return solution_to_data(solve_with(problem, Budget("bytes", budget_bytes), brief, start))

    try:
        solution, _ = solved_once("solutions", identity, settings, solve, partial(_with_own_times, problem))
    except BudgetTooSmall as error:
        if isinstance(error, Unsolved) and error.shortfall.is_own:
            raise error.shortfall.of_whole_budget(total, options.reserve_bytes).refusal() from None
        schedule = floor.schedule(total, error.status)
    else:
        assert solution is not None
        schedule = call.as_schedule(problem, warn_if_fallback(solution), options)
    log.info("%s", schedule)
    return schedule


def _with_own_times(problem: Problem, data: Any) -> Solution | None:
    """A solution that may have been found with other measurements of the same ops."""
    try:
        solution = solution_from_data(Fields(data, "A solution"))
        replay = simulate(problem, solution.steps)
    except CheckmateError:
        return None
    if replay.peak_bytes > solution.budget_bytes:
        return None
    if math.isclose(replay.time, solution.time) and replay.peak_bytes == solution.peak_bytes:
        return solution
    anew = solution_of(problem, solution.steps, solution.budget_bytes, solution.solver)
    return replace(anew, ran_out_of_time=solution.ran_out_of_time, is_fallback=solution.is_fallback)


def solution_of(problem: Problem, steps: Sequence[Step], budget_bytes: int, solver: str) -> Solution:
    replay, once_each = simulate(problem, steps), sum(op.variants[0].time for op in problem.ops)
    bound = min(once_each, replay.time)
    return Solution(tuple(steps), budget_bytes, replay.peak_bytes, replay.time, FEASIBLE, bound, solver)


def usable_bytes(total_bytes: int, options: Options) -> int:
    return options.settings.usable_bytes(total_bytes - options.reserve_bytes)


def room_in(total_bytes: int, options: Options) -> Room:
    """The least budget has none to spare. A user who has set a reserve has seen to the loss."""
    return (
        Room() if options.budget.kind == "min" else Room(usable_bytes(total_bytes, options), not options.reserve_bytes)
    )


class Floor:
    """The schedule with the lowest peak, the same in every run. It also fits after a forward that kept nothing."""

    def __init__(self, call: LiveCall, options: Options) -> None:
        self._call, self._options = call, options

    @cached_property
    def _problem(self) -> Problem:
        return self._call.problem(Room())

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        return leanest_steps(self._problem, self._options.settings)

    @cached_property
    def rest(self) -> tuple[Problem, tuple[Step, ...]]:
        guide, problem = Guide.of(self._problem, self.steps), self._call.step.rest((), Room())
        return problem, guide.steps(problem)

    @cached_property
    def budget_bytes(self) -> int:
        peak_bytes = max(simulate(*each).peak_bytes for each in ((self._problem, self.steps), self.rest))
        return self._options.settings.budget_for(peak_bytes) + self._options.reserve_bytes

    def schedule(self, total_bytes: int, status: str = NOT_FOUND) -> Schedule:
        if total_bytes < self.budget_bytes:
            raise self.refusal(total_bytes, status)
        options = self._options
        solution = solution_of(self._problem, self.steps, total_bytes - options.reserve_bytes, options.settings.solver)
        return self._call.as_schedule(self._problem, solution, options)

    def refusal(self, total_bytes: int, status: str) -> BudgetTooSmall:
        def least_bytes(options: Options) -> int:
            return Floor(self._call, options).budget_bytes

        return live_refusal(self._call, self._options, self.rest, total_bytes, status, self.budget_bytes, least_bytes)
