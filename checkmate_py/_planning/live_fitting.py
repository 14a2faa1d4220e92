"""Fits the schedules of a live model to each step, whose branches and sizes may be new."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .._core.budget import Budget
from .._core.errors import BudgetTooSmall, CheckmateError, brief
from .._core.problem import Problem, Step
from .._core.schedule import LIVE, InputSpec, Schedule, planned_for
from .._core.simulator import simulate
from .._core.solution import REPAIR
from .._live import Program, Room
from .._live.problem import SCALAR_BYTES
from .._rewrites import RELEASE
from .._solvers import SOLVERS, refit
from .allowance import Allowance
from .guide import Guide
from .live import Floor, LiveCall, first_schedule, may_grow, room_in, solution_of, solved_within, usable_bytes
from .options import Options
from .passes import Need
from .planner import Planner

log = logging.getLogger("checkmate_py")

_MOST_SCHEDULES = 16
_REFIT_MARGIN = 0.01  # sizes that have changed once will change again
_LEAST_KNOWN = 0.5  # of a loaded schedule's calls. With fewer in common, it is another model's
_NO_REPLAYS = Guide({}, {})


class Fitted(NamedTuple):
    program: Program
    schedule: Schedule
    need: Need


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
        if covering:
            return min(covering, key=lambda schedule: _elements(schedule.inputs))
        return max(live, key=lambda schedule: _elements(schedule.inputs), default=None)

    def guide(self, schedule: Schedule) -> Guide:
        if id(schedule) not in self._guides:
            self._guides[id(schedule)] = schedule, Guide.of(schedule.problem, schedule.steps)
        return self._guides[id(schedule)][1]

    def for_forward(
        self, schedule: Schedule, inputs: tuple[InputSpec, ...]
    ) -> tuple[int, Mapping[str, tuple[int, ...]]]:
        """Its limit, less what its own count leaves out, and what it keeps: all, if the step is likely to fit so."""
        limit_bytes = usable_bytes(self._budget_bytes(schedule), self._planner.options)
        unseen = sum(op.kind == "forward" for op in schedule.problem.ops) * 2 * SCALAR_BYTES
        guide = _NO_REPLAYS if _likely_eager_bytes(schedule, inputs) <= limit_bytes else self.guide(schedule)
        return limit_bytes - unseen, guide.kept

    def _budget_bytes(self, schedule: Schedule) -> int:
        if account := self._planner.account:
            return max(account.allowance().pass_bytes(account.allowance().prefers_release), 1)
        return schedule.budget_bytes

    def fit(self, call: LiveCall, followed: Schedule | None) -> Fitted:
        """For a forward that has followed this schedule, or none."""
        options, account = self._planner.options, self._planner.account
        if account is None:
            call = call.releasing() if followed and RELEASE in followed.rewrites else call
            return self._fit(call, followed or self._first(call, first_schedule(call, options)), followed, options)
        account.meet(call.device, call.weights)
        return account.within(partial(self._fit_within, call, followed))

    def _fit_within(self, call: LiveCall, followed: Schedule | None, allowance: Allowance) -> Fitted:
        options, output_bytes = self._planner.options, call.step.output_bytes
        if followed is None or output_bytes > allowance.output_bytes:
            schedule = self._first(call, solved_within(call, options, allowance, first_schedule))
        call, schedule = call.releasing() if allowance.prefers_release else call, followed or schedule
        try:
            return self._fit(
                call, schedule, followed, replace(options, budget=Budget("bytes", self._budget_bytes(schedule)))
            )
        except BudgetTooSmall as error:
            raise allowance.refusal(error, output_bytes) from None

    def _first(self, call: LiveCall, schedule: Schedule) -> Schedule:
        self._has_guessed = call.step.has_guesses
        return self._adopt(schedule, None)

    def _fit(self, call: LiveCall, schedule: Schedule, followed: Schedule | None, options: Options) -> Fitted:
        if followed:
            if followed is self._planner.loaded and not self._has_run:
                _check_same_model(call, followed)
            is_outdated = self._has_guessed and not call.step.has_guesses and followed is not self._planner.loaded
            if not is_outdated and (fitted := self._fitted(call, followed, options, lambda *_: None)):
                return fitted
            schedule, self._has_guessed = self._refitted(call, followed, options), False
        if fitted := self._fitted(call, schedule, options, refit):
            return fitted
        floor, total = Floor(call, options), self._budget_bytes(schedule)
        if floor.budget_bytes > total:
            schedule = self._adopt(floor.schedule(_allowed(call, floor, total, options)), schedule)
        return _with_need(call, schedule, *floor.rest)

    def _fitted(
        self, call: LiveCall, schedule: Schedule, options: Options, repair: Callable[..., Any]
    ) -> Fitted | None:
        step, total = call.step, self._budget_bytes(schedule)
        self._has_run, limit_bytes = True, usable_bytes(total, options)
        if step.forward_bytes > limit_bytes:
            return None
        has_all = _likely_eager_bytes(schedule, call.inputs) <= limit_bytes
        for kept in (step.kept, ()) if repair is refit and step.kept else (step.kept,):
            rest = step.rest(kept, room_in(total, options))
            for guide in (_NO_REPLAYS, self.guide(schedule)) if has_all else (self.guide(schedule),):
                if simulate(rest, steps := guide.steps(rest)).peak_bytes <= limit_bytes:
                    return _with_need(call, schedule, rest, steps)
            if repaired := repair(rest, limit_bytes, steps):
                return _with_need(call, schedule, rest, repaired)
        if schedule is self._planner.loaded and schedule.inputs == call.inputs:
            rest = step.rest(step.kept, Room(limit_bytes))  # a problem from `extract` leaves no room for a loss outside
            if simulate(rest, steps := self.guide(schedule).steps(rest)).peak_bytes <= limit_bytes:
                return _with_need(call, schedule, rest, steps)
        return None

    def _refitted(self, call: LiveCall, schedule: Schedule, options: Options) -> Schedule:
        """A share is one of the declared largest step, or else of the largest so far."""
        total = self._budget_bytes(schedule)
        if options.budget.kind == "share" and self._planner.largest is None:
            total = max(total, options.budget.in_bytes(call.eager.peak_bytes) or 0)
        if options.settings.function:  # a repair would not be that solver's answer
            try:
                return self._adopt(first_schedule(call, replace(options, budget=Budget("bytes", total))), schedule)
            except BudgetTooSmall:
                if not may_grow(call, options.budget, (floor := Floor(call, options)).budget_bytes):
                    raise
                return self._adopt(floor.schedule(max(total, floor.budget_bytes)), schedule)
        problem, limit_bytes = call.problem(room_in(total, options)), usable_bytes(total, options)
        start = self.guide(schedule).steps(problem)
        steps = refit(problem, int(limit_bytes * (1 - _REFIT_MARGIN)), start) or refit(problem, limit_bytes, start)
        if steps is None:
            floor = Floor(call, options)
            return self._adopt(floor.schedule(_allowed(call, floor, total, options)), schedule)
        was_given = schedule.solution.solver not in SOLVERS and schedule.solution.solver != REPAIR
        name = options.settings.solver if schedule.solution.solver in SOLVERS else REPAIR
        solution = solution_of(problem, steps, total - options.reserve_bytes, name)
        log.log(
            logging.WARNING if was_given else logging.INFO,
            "Fitted the schedule of %s, from the solver %s, to a step with other branches or sizes.",
            call.step.name, schedule.solution.solver,
        )  # fmt: skip
        return self._adopt(call.as_schedule(problem, solution, options), schedule)

    def _adopt(self, schedule: Schedule, earlier: Schedule | None) -> Schedule:
        """It takes the place of one for the same inputs."""
        planner = self._planner
        schedule = replace(schedule, total=planner.account.allowance().total) if planner.account else schedule
        guide = self.guide(schedule)
        self._guides[id(schedule)] = schedule, guide.over(self.guide(earlier)) if earlier else guide
        own = [s for s in planner.schedules if s.capture == LIVE and s is not planner.loaded]
        others = [s for s in own if s.inputs != schedule.inputs][1 - _MOST_SCHEDULES :]
        for gone in (s for s in own if all(s is not other for other in others)):
            planner.forget(gone)
            self._guides.pop(id(gone), None)
        planner.schedules.append(schedule)
        return schedule


def tried_schedule(call: LiveCall, options: Options) -> Schedule:
    """For a later run. A step that has had to drop what it keeps can need a little more than the solver's answer."""
    return LivePlanner(Planner(options)).fit(call, None).schedule


def _allowed(call: LiveCall, floor: Floor, total_bytes: int, options: Options) -> int:
    return max(total_bytes, floor.budget_bytes) if may_grow(call, options.budget, floor.budget_bytes) else total_bytes


def _with_need(call: LiveCall, schedule: Schedule, rest: Problem, steps: Sequence[Step]) -> Fitted:
    step = call.step
    need = Need.of(rest, [steps], 0, step.output_bytes, step.releases)
    peak_bytes = max(need.peak_bytes, step.forward_bytes) + schedule.reserve_bytes
    return Fitted(step.program(rest, steps), schedule, replace(need, peak_bytes=peak_bytes))


def _likely_eager_bytes(schedule: Schedule, inputs: tuple[InputSpec, ...]) -> float:
    """All but the results grows at least in step with the inputs. A wrong guess costs time, and never memory."""
    planned, share = schedule.eager_peak_bytes, _elements(inputs) / (_elements(schedule.inputs) or 1)
    if share >= 1 or not schedule.recomputed:
        return math.inf
    return min(planned, share * planned + sum(schedule.problem.values[value] for value in schedule.problem.results))


def _elements(inputs: tuple[InputSpec, ...]) -> int:
    return sum(math.prod(spec.shape) for spec in inputs)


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
            f"The schedule was planned for another model, or for weights of other shapes than this {call.step.name} "
            f"has. It is for {planned_for(schedule)}. Plan again for this model, or pass a budget instead."
        )
