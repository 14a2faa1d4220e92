"""Serves a call of another shape, or with another allowance, from a schedule that exists. It solves nothing anew."""

import logging
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .._capture import Trace
from .._core.problem import Problem
from .._core.schedule import InputSpec, Schedule
from .._core.simulator import simulate
from .._core.solution import FEASIBLE, REPAIR, Solution
from .._graph.sizes import Formulas
from .._measure.extract import build_problem
from .._measure.workspaces import Workspaces
from .._rewrites import FOLD, LOSS_HEAD, RELEASE, Rewrites, is_sliced
from .._solvers import eager_cost
from .captured import Call, CapturedCall, input_specs
from .passes import Need
from .planner import Planner, covers
from .repairs import Plan, Repairs
from .rewrite_sites import lean_rewrites
from .sized import Shape, SizedGraph

log = logging.getLogger("checkmate_py")

_MOST_FAMILIES, _MOST_GRAPHS = 6, 6
_NEAR = 1.25  # up to this growth, what a solve has found to be least or best is taken to stay so


class _Family:
    """What comes from one schedule with one set of rewrites. Most shapes share one graph."""

    def __init__(self, schedule: Schedule, rewrites: Rewrites) -> None:
        self.schedule, self.rewrites = schedule, rewrites
        self.graphs: list[SizedGraph] = []
        self.repairs: Repairs | None = None


class _Offer(NamedTuple):
    """A family at one call's shape."""

    family: _Family
    shape: Shape
    repairs: Repairs


class _Room(NamedTuple):
    """`budget_bytes` includes the reserve. `eager_bytes` is eager's peak, if a share has been taken of it."""

    budget_bytes: int
    reserve_bytes: int
    margin: float
    eager_bytes: int = 0

    @property
    def limit_bytes(self) -> int:
        for_steps = self.budget_bytes - self.reserve_bytes
        return for_steps - math.ceil(for_steps * self.margin)


class Fit(NamedTuple):
    """A plan that fits the call. It falls under `schedule`, which is for this shape or a larger one."""

    shape: Shape
    repairs: Repairs
    plan: Plan
    schedule: Schedule
    need: Need
    budget_bytes: int  # without the reserve

    def problem(self) -> Problem:
        return self.repairs.problem(self.shape, self.plan.step_lists)


class Resizer:
    """For one trace, of which `captured` is a call. `mode` is as the planner takes it."""

    def __init__(self, planner: Planner, trace: Trace, captured: CapturedCall, mode: Hashable) -> None:
        self._planner, self._trace, self._mode, self._name = planner, trace, mode, captured.name
        self._identity = captured.graph.fingerprint, captured.weights_digest, captured.graph.device.type
        self._families: list[_Family] = []
        self._workspaces = Workspaces()
        self._lean: Rewrites | None = None
        self._lean_growth = 0.0  # at which those were found. A region may be worth slicing only at a larger shape
        self._needs_lean = False
        # Stored steps run as they are, and so do a baseline's.
        self._is_fixed = bool(planner.loaded) or planner.trusts_traces or planner.options.settings.solver != "auto"

    def prepare(self, call: Call, captured: CapturedCall, schedule: Schedule, is_unchecked: bool) -> None:
        """Does, right after a solve, the work that the next shape would otherwise wait for."""
        arguments = captured.arguments[: len(captured.arguments) - len(self._trace.constants)]
        if offer := self._offer(schedule, schedule.rewrites, call, arguments):
            offer.shape.measurer = captured.profiler
            room = _Room(schedule.budget_bytes, schedule.reserve_bytes, self._planner.options.settings.margin)
            offer.repairs.prepare(offer.shape)
            offer.repairs.note_solved(offer.shape, room.limit_bytes)
            for steps in plan.step_lists if (plan := offer.repairs.own(offer.shape)) else ():
                offer.shape.program(steps, is_unchecked)

    def fit(self, call: Call, arguments: Sequence[Any]) -> Fit | None:
        """None if it takes a solve."""
        inputs, schedules = input_specs(call), self._planner.schedules
        known = [s for s in schedules if (s.fingerprint, s.weights_digest, s.device_type) == self._identity]
        covering = [schedule for schedule in known if covers(schedule, inputs)]
        if not (covering if self._is_fixed else known):
            return None
        base = (_solved(covering) or _solved(known) or known)[-1]
        own = self._offer(base, base.rewrites, call, arguments)
        room = own and self._room(own, inputs, covering)
        if not own or not room:
            return None
        if plan := own.repairs.plain(own.shape, room.limit_bytes):
            return self._fit(own, plan, room, inputs, covering)
        for rewrites in self._rewrites_to_try(own):
            offer = own if rewrites == base.rewrites else self._offer(base, rewrites, call, arguments)
            its = self._allowed(offer) if offer and self._planner.account else room
            if offer and its and (plan := offer.repairs.best(offer.shape, its.limit_bytes)):
                self._needs_lean |= LOSS_HEAD in rewrites.keys() - base.rewrites.keys()
                return self._fit(offer, plan, its, inputs, covering)
        return None

    def _rewrites_to_try(self, own: _Offer) -> Iterator[Rewrites]:
        """A schedule that had memory to spare lacks the rewrites that save it."""
        base, account = own.family.schedule, self._planner.account
        usual = {**base.rewrites, **({RELEASE: ("all",)} if account and account.allowance().prefers_release else {})}
        is_lean_first = self._needs_lean or not base.recomputed or own.repairs.growth(own.shape) > _NEAR
        if not is_lean_first:
            yield usual
        lean = self._lean_rewrites(own)
        if LOSS_HEAD in lean:
            yield {**usual, LOSS_HEAD: lean[LOSS_HEAD]}
        if is_lean_first:
            yield usual
        if lean.keys() - {LOSS_HEAD}:
            yield {**usual, **lean}
        if usual != base.rewrites:
            yield base.rewrites

    def _lean_rewrites(self, own: _Offer) -> Rewrites:
        options, rewrites, sized = self._planner.options, own.family.rewrites, own.shape.sized
        if self._is_fixed or options.exact:
            return {}
        if self._lean is None or own.repairs.growth(own.shape) > _NEAR * self._lean_growth:
            graph = own.shape.bind((FOLD in rewrites and sized.folded) or sized.eager)
            self._lean = {name: tuple(sites) for name, sites in lean_rewrites(graph, options.settings.without).items()}
            self._lean_growth = own.repairs.growth(own.shape)
        return {name: sites for name, sites in self._lean.items() if name not in rewrites}

    def _offer(self, schedule: Schedule, rewrites: Rewrites, call: Call, arguments: Sequence[Any]) -> _Offer | None:
        """None if the call has another graph at this shape."""
        family = next((f for f in self._families if f.schedule is schedule and f.rewrites == rewrites), None)
        family = _used(self._families, family or _Family(schedule, rewrites), _MOST_FAMILIES)
        sizes = self._trace.sizes(arguments)
        bound = ((sized, binding) for sized in reversed(family.graphs) if (binding := sized.formulas.at(sizes)))
        sized, binding = next(bound, (None, None))
        if sized is None:
            sized = self._sized(rewrites, call, arguments)
            binding = sized.formulas.at(sizes)
        assert binding is not None
        if _used(family.graphs, sized, _MOST_GRAPHS).eager.fingerprint != schedule.fingerprint:
            return None
        shape = Shape(sized, binding, [*arguments, *self._trace.constants], self._workspaces)
        family.repairs = family.repairs or Repairs(schedule, shape, self._planner.options.settings, self._is_fixed)
        return _Offer(family, shape, family.repairs)

    def _sized(self, rewrites: Rewrites, call: Call, arguments: Sequence[Any]) -> SizedGraph:
        options, sizes = self._planner.options, self._trace.sizes(arguments)

        def of(trace: Trace, formulas: Formulas) -> SizedGraph:
            captured = CapturedCall.of(self._name, trace, arguments, call, options.exact, options.arena)
            return SizedGraph(captured, rewrites, formulas)

        try:
            return of(self._trace.with_formulas(formulas := Formulas(sizes)), formulas)
        except TypeError as error:
            log.info("The graph of %s is made again for each shape, as a part needs its sizes: %s.", self._name, error)
        formulas = Formulas(sizes)
        formulas.decided(operator.eq, formulas.given(tuple), sizes)
        return of(self._trace, formulas)

    def _room(self, own: _Offer, inputs: tuple[InputSpec, ...], covering: list[Schedule]) -> _Room | None:
        planner, base = self._planner, own.family.schedule
        if planner.account:
            return self._allowed(own)
        budget, margin = planner.options.budget, planner.options.settings.margin
        holder = covering[-1] if covering else planner.budget_holder(inputs, base.weights_digest, self._mode)
        if holder or budget.kind in ("bytes", "auto"):
            return _Room((holder or base).budget_bytes, (holder or base).reserve_bytes, margin)
        if budget.kind == "share":
            eager_bytes = _eager_peak_bytes(own)
            return _Room(budget.in_bytes(eager_bytes) or 0, base.reserve_bytes, margin, eager_bytes)
        if own.repairs.growth(own.shape) > _NEAR or not (plan := own.repairs.own(own.shape)):
            return None
        peak_bytes = max(int(own.shape.memory_bytes(steps).max()) for steps in plan.step_lists)
        return _Room(math.ceil((peak_bytes + 1) / (1 - margin)) + base.reserve_bytes, base.reserve_bytes, margin)

    def _allowed(self, offer: _Offer) -> _Room | None:
        assert self._planner.account is not None
        allowance, options = self._planner.account.allowance(), self._planner.options
        if offer.shape.output_bytes > allowance.output_bytes:
            return None
        reserve_bytes = allowance.loss_bytes(options, offer.shape.outside_loss_bytes)
        return _Room(allowance.pass_bytes(RELEASE in offer.family.rewrites), reserve_bytes, options.settings.margin)

    def _fit(
        self, offer: _Offer, plan: Plan, room: _Room, inputs: tuple[InputSpec, ...], covering: list[Schedule]
    ) -> Fit:
        shape, releases = offer.shape, RELEASE in offer.family.rewrites
        schedule = next((s for s in reversed(covering) if (RELEASE in s.rewrites) == releases), None)
        peak_bytes = max(int(shape.memory_bytes(steps).max()) for steps in plan.step_lists)
        if schedule is None or (schedule.inputs == inputs and schedule.peak_bytes > room.limit_bytes):
            schedule = self._schedule(offer, plan, room, inputs)
            self._planner.adopt(schedule, self._mode)
            log.info("Repaired the schedule of %s for the inputs %s.", self._name, ", ".join(map(str, inputs)))
        kept_bytes = max(map(shape.kept_bytes, plan.step_lists))
        need = Need(peak_bytes + room.reserve_bytes, kept_bytes, shape.output_bytes, releases)
        return Fit(shape, offer.repairs, plan, schedule, need, room.budget_bytes - room.reserve_bytes)

    def _schedule(self, offer: _Offer, plan: Plan, room: _Room, inputs: tuple[InputSpec, ...]) -> Schedule:
        base, account, growth = offer.family.schedule, self._planner.account, offer.repairs.growth(offer.shape)
        eager_bytes = room.eager_bytes or int(base.eager_peak_bytes * growth)
        problem = offer.repairs.problem(offer.shape, plan.step_lists)
        problem = replace(problem, eager_peak_bytes=problem.eager_peak_bytes and eager_bytes)
        (steps, *safe), replay = plan.step_lists, simulate(problem, plan.step_lists[0])
        bound = min(sum(min(v.time for v in op.variants) for op in problem.ops if not op.optional), replay.time)
        budget_bytes = room.budget_bytes - room.reserve_bytes
        solution = Solution(steps, budget_bytes, replay.peak_bytes, replay.time, FEASIBLE, bound, REPAIR)
        scale = eager_bytes / max(base.eager_peak_bytes, 1)
        rewrites = {name: tuple(sites) for name, sites in offer.family.rewrites.items()}
        return replace(
            base, problem=problem, solution=solution, inputs=inputs, reserve_bytes=room.reserve_bytes,
            eager_peak_bytes=eager_bytes, eager_time_s=base.eager_time_s * growth, rewrites=rewrites,
            eager_memory=tuple((time_s * growth, round(nbytes * scale)) for time_s, nbytes in base.eager_memory),
            safe_steps=safe[0] if safe else (), total=account.allowance().total if account else None,
        )  # fmt: skip


def _solved(schedules: list[Schedule]) -> list[Schedule]:
    return [schedule for schedule in schedules if schedule.solution.solver != REPAIR]


def _used(items: list[Any], item: Any, most: int) -> Any:
    """The list has what was used last at its end, and forgets the oldest."""
    items[:] = [*(other for other in items if other is not item), item][-most:]
    return item


def _eager_peak_bytes(own: _Offer) -> int:
    """Wide values, which slices exist to avoid, are counted without being made."""
    graph, profiler, base = own.shape.bind(own.shape.sized.eager), own.shape.profiler(), own.family.schedule
    if is_sliced(base.rewrites) or lean_rewrites(graph, ()):
        profiler.room_bytes = base.budget_bytes
    steps = {(node.name, variant.name) for node in graph.nodes for variant in node.variants}
    return eager_cost(build_problem(graph, own.shape.sized.name, profiler, only=steps, estimate=True)).peak_bytes
