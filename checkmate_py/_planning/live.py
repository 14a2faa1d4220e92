"""Plans live steps: solves for the first, and fits that answer to each later one."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from .._core import disk_cache
from .._core.budget import Budget
from .._core.errors import BudgetTooSmall, CheckmateError, brief
from .._core.fields import Fields
from .._core.problem import Problem, Step
from .._core.schedule import LIVE, InputSpec, Schedule
from .._core.simulator import simulate
from .._core.solution import FEASIBLE, INFEASIBLE, NOT_FOUND, Solution, solution_from_data, solution_to_data
from .._live import LiveStep, Program, Room
from .._live.problem import SCALAR_BYTES
from .._measure.profile import machine
from .._solvers import could_fit, leanest_steps, refit, solve_with
from .._torch.ranks import once_for_all
from .guide import Guide
from .planner import Planner, free_budget
from .refusal import live_refusal
from .search import Eager, Options

log = logging.getLogger("checkmate_py")

_MOST_SCHEDULES = 16
_REFIT_MARGIN = 0.01  # sizes that have changed once will change again
_LEAST_KNOWN = 0.5  # of a loaded schedule's calls. With fewer in common, it is another model's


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

    def problem(self, room: Room) -> Problem:
        return replace(self.step.whole(room), eager_peak_bytes=self.eager.peak_bytes)

    def as_schedule(self, problem: Problem, solution: Solution, options: Options) -> Schedule:
        wiring = [(op.name, op.variants[0].inputs) for op in problem.ops]
        return Schedule(
            problem, solution, disk_cache.digest(wiring), self.weights_digest, self.device.type, self.inputs, True,
            options.reserve_bytes, self.eager.peak_bytes, self.eager.time_s, eager_memory=self.eager.memory,
            capture=LIVE,
        )  # fmt: skip


def first_schedule(call: LiveCall, options: Options) -> Schedule:
    """A whole solve."""
    try:
        return _solved(call, options)
    except BudgetTooSmall as error:
        if not _may_grow(call, options.budget, error.smallest):
            raise
        return _Floor(call, options).schedule(error.smallest)


def _may_grow(call: LiveCall, budget: Budget, smallest_bytes: int) -> bool:
    """A share of 100% or more may, by the copies that replays read and that eager does without."""
    is_whole = budget.kind == "share" and budget.amount >= 1
    return budget.kind == "min" or (is_whole and smallest_bytes <= call.eager.peak_bytes + call.step.copied_bytes)


def _solved(call: LiveCall, options: Options) -> Schedule:
    budget, settings = options.budget, options.settings
    if budget.kind == "auto":
        budget = Budget("bytes", free_budget(call.device, call.weights))
    total = budget.in_bytes(call.eager.peak_bytes)
    floor = _Floor(call, options)
    total = floor.budget_bytes if total is None else total
    budget_bytes = max(total - options.reserve_bytes, 1)
    problem = call.problem(_room(total, options))
    if not could_fit(problem, _usable(total, options)):
        raise floor.refusal(total, INFEASIBLE)
    shape = [(op.name, op.once, v.inputs, v.outputs, v.workspace) for op in problem.ops for v in op.variants]
    key = disk_cache.digest(machine(call.device), shape, dict(problem.values), budget_bytes, repr(settings))

    def solved() -> Any:
        with disk_cache.lock(key):
            data = None if settings.write_model else disk_cache.read("solutions", key)
            if _with_own_times(problem, data) is None:
                start = floor.steps if budget.kind == "min" else ()
                data = solution_to_data(solve_with(problem, Budget("bytes", budget_bytes), settings, start))
                disk_cache.write("solutions", key, data)
        return data

    try:
        solution = _with_own_times(problem, once_for_all(key, solved)) or _with_own_times(problem, solved())
    except BudgetTooSmall as error:
        schedule = floor.schedule(total, error.status)
    else:
        assert solution is not None
        schedule = call.as_schedule(problem, solution, options)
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
    return _solution(problem, solution.steps, solution.budget_bytes, solution.solver)


def _solution(problem: Problem, steps: Sequence[Step], budget_bytes: int, solver: str) -> Solution:
    replay, once_each = simulate(problem, steps), sum(op.variants[0].time for op in problem.ops)
    bound = min(once_each, replay.time)
    return Solution(tuple(steps), budget_bytes, replay.peak_bytes, replay.time, FEASIBLE, bound, solver)


def _usable(total_bytes: int, options: Options) -> int:
    budget_bytes = total_bytes - options.reserve_bytes
    return budget_bytes - math.ceil(budget_bytes * options.settings.margin)


def _room(total_bytes: int, options: Options) -> Room:
    """The least budget has none to spare. A user who has set a reserve has seen to the loss."""
    return Room() if options.budget.kind == "min" else Room(_usable(total_bytes, options), not options.reserve_bytes)


class _Floor:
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
        total = max(int(peak_bytes / (1 - self._options.settings.margin)), 1) + self._options.reserve_bytes
        while _usable(total, self._options) < peak_bytes:
            total += 1
        return total

    def schedule(self, total_bytes: int, status: str = NOT_FOUND) -> Schedule:
        if total_bytes < self.budget_bytes:
            raise self.refusal(total_bytes, status)
        options = self._options
        solution = _solution(self._problem, self.steps, total_bytes - options.reserve_bytes, options.settings.solver)
        return self._call.as_schedule(self._problem, solution, options)

    def refusal(self, total_bytes: int, status: str) -> BudgetTooSmall:
        def least_bytes(options: Options) -> int:
            return _Floor(self._call, options).budget_bytes

        return live_refusal(self._call, self._options, self.rest, total_bytes, status, self.budget_bytes, least_bytes)


class LivePlanner:
    """Works on the live schedules of a model's planner."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._guides = planner, dict[int, tuple[Schedule, Guide]]()
        self._has_run = False
        self._has_guessed = False  # the first schedule has left room for nodes that had not been measured

    def nearest(self, inputs: tuple[InputSpec, ...]) -> Schedule | None:
        """The smallest that covers the inputs or, if none does, the largest. Of equals, the latest."""
        live = [schedule for schedule in reversed(self._planner.schedules) if schedule.capture == LIVE]
        covering = [s for s in live if len(s.inputs) == len(inputs) and all(map(InputSpec.covers, s.inputs, inputs))]
        return min(covering, key=_elements) if covering else max(live, key=_elements, default=None)

    def guide(self, schedule: Schedule) -> Guide:
        if id(schedule) not in self._guides:
            self._guides[id(schedule)] = schedule, Guide.of(schedule.problem, schedule.steps)
        return self._guides[id(schedule)][1]

    def forward_limit_bytes(self, schedule: Schedule) -> int:
        """Less what forward's own count leaves out."""
        unseen = sum(op.kind == "forward" for op in schedule.problem.ops) * 2 * SCALAR_BYTES
        return _usable(schedule.budget_bytes, self._planner.options) - unseen

    def program(self, call: LiveCall, followed: Schedule | None) -> tuple[Program, Schedule]:
        """For a forward that has followed this schedule, or none."""
        options, step = self._planner.options, call.step
        if followed is None:
            schedule = self._adopt(first_schedule(call, options), None)
        else:
            if followed is self._planner.loaded and not self._has_run:
                _check_same_model(call, followed)
            is_outdated = self._has_guessed and not step.has_guesses and followed is not self._planner.loaded
            if not is_outdated and (program := self._fitted(step, followed, lambda *_: None)):
                return program, followed
            schedule = self._refitted(call, followed)
        self._has_guessed = step.has_guesses and followed is None
        if program := self._fitted(step, schedule, refit):
            return program, schedule
        floor = _Floor(call, options)
        if floor.budget_bytes > schedule.budget_bytes:
            schedule = self._adopt(floor.schedule(self._allowed(call, floor, schedule.budget_bytes)), schedule)
        return step.program(*floor.rest), schedule

    def _fitted(self, step: LiveStep, schedule: Schedule, repair: Callable[..., Any]) -> Program | None:
        self._has_run, limit_bytes = True, _usable(schedule.budget_bytes, self._planner.options)
        if step.forward_bytes > limit_bytes:
            return None
        for kept in (step.kept, ()) if repair is refit and step.kept else (step.kept,):
            rest = step.rest(kept, _room(schedule.budget_bytes, self._planner.options))
            steps: Any = self.guide(schedule).steps(rest)
            if simulate(rest, steps).peak_bytes <= limit_bytes or (steps := repair(rest, limit_bytes, steps)):
                return step.program(rest, steps)
        return None

    def _allowed(self, call: LiveCall, floor: _Floor, total_bytes: int) -> int:
        may_grow = _may_grow(call, self._planner.options.budget, floor.budget_bytes)
        return max(total_bytes, floor.budget_bytes) if may_grow else total_bytes

    def _refitted(self, call: LiveCall, schedule: Schedule) -> Schedule:
        """A share is one of the largest step so far."""
        options, total = self._planner.options, schedule.budget_bytes
        if options.budget.kind == "share":
            total = max(total, options.budget.in_bytes(call.eager.peak_bytes) or 0)
        problem, limit_bytes = call.problem(_room(total, options)), _usable(total, options)
        start = self.guide(schedule).steps(problem)
        steps = refit(problem, int(limit_bytes * (1 - _REFIT_MARGIN)), start) or refit(problem, limit_bytes, start)
        if steps is None:
            floor = _Floor(call, options)
            return self._adopt(floor.schedule(self._allowed(call, floor, total)), schedule)
        solution = _solution(problem, steps, total - options.reserve_bytes, options.settings.solver)
        log.info("Fitted the schedule of %s to a step with other branches or sizes.", call.step.name)
        return self._adopt(call.as_schedule(problem, solution, options), schedule)

    def _adopt(self, schedule: Schedule, earlier: Schedule | None) -> Schedule:
        """It takes the place of one for the same inputs."""
        planner, guide = self._planner, self.guide(schedule)
        self._guides[id(schedule)] = schedule, guide.over(self.guide(earlier)) if earlier else guide
        own = [s for s in planner.schedules if s.capture == LIVE and s is not planner.loaded]
        others = [s for s in own if s.inputs != schedule.inputs][1 - _MOST_SCHEDULES :]
        for gone in (s for s in own if all(s is not other for other in others)):
            planner.forget(gone)
            self._guides.pop(id(gone), None)
        planner.schedules.append(schedule)
        return schedule


def _elements(schedule: Schedule) -> int:
    return sum(math.prod(spec.shape) for spec in schedule.inputs)


def _check_same_model(call: LiveCall, schedule: Schedule) -> None:
    if schedule.device_type != call.device.type:
        raise CheckmateError(
            f"The schedule was planned for the device type {brief(schedule.device_type)}, and the model runs on "
            f"'{call.device.type}'. Move the model, or plan again on this device."
        )
    ours, theirs = ({op.name for op in p.ops if not op.once} for p in (call.step.whole(Room()), schedule.problem))
    is_alike = len(ours & theirs) >= _LEAST_KNOWN * min(len(ours), len(theirs))
    if schedule.weights_digest != call.weights_digest or not is_alike:
        raise CheckmateError(
            f"The schedule was planned for another model ({brief(schedule.problem.name)}), or for weights of other "
            f"shapes than this {call.step.name} has. Plan again for this model, or pass a budget instead."
        )
