"""One training step of a model, captured either way and not run: what `plan`, `extract` and the studies work on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import torch
from torch import nn

from .._capture import Capture, Trace, check_traceable
from .._core.errors import CannotTrace
from .._core.problem import Problem
from .._core.schedule import LIVE, TRACE, Schedule
from .._live import Room
from .._measure.extract import build_problem
from .._planning.account import Account
from .._planning.captured import Call, CapturedCall
from .._planning.live import LiveCall, solved_within
from .._planning.live_fitting import tried_schedule
from .._planning.options import Options
from .._planning.planner import make_schedule, schedule_within
from .._planning.search import Eager, origin_of, safe_problem, tight_problem
from .._planning.warm_up import start_warm_up
from .._solvers import eager_cost
from .._torch.device import hardware
from .automatic import note_live
from .checkpoints import plain_layers, switchable
from .functions import name_of
from .live import ASKED, check_options, own_error, rehearse
from .planned import PlannedForward
from .surroundings import Surroundings
from .traced import may_be_live, traced_forward

T = TypeVar("T")


class CapturedStep(Protocol):
    capture: str

    def problem(self) -> Problem:
        """Eager's ops with all the variants that the device can run."""

    def safe_problem(self) -> Problem:
        """The same, with only the variants that can run whatever the weights are."""

    def tight_problem(self, options: Options) -> tuple[Problem, Eager]:
        """The one that a tight limit on the whole run would be solved on, and eager's cost."""

    def eager(self) -> Eager: ...

    def eager_peak_bytes(self) -> int:
        """Quicker than `eager`, where times need not be measured for it."""

    def schedule(self, options: Options) -> Schedule: ...

    def schedule_within(self, account: Account, options: Options) -> Schedule:
        """The account has begun this step's call."""

    def with_origin(self, problem: Problem, options: Options) -> Problem:
        """`problem` or `safe_problem`, so that its solutions can be run."""


def capture_step(model: nn.Module, call: Call, options: Options) -> CapturedStep:
    return work_on_step(model, call, options, lambda step: step)


def work_on_step(model: nn.Module, call: Call, options: Options, work: Callable[[CapturedStep], T]) -> T:
    """A trace can still fail in `work`, when its ops first run."""
    forward: Any = model.forward.__wrapped__ if isinstance(model.forward, PlannedForward) else model.forward
    reason = ASKED
    start_warm_up(model, options.exact or options.capture == LIVE)
    with plain_layers(model, switchable(model)):
        if options.capture != LIVE:
            try:
                return work(_Traced(_trace(model, forward, call, options)))
            except CannotTrace as refusal:
                if not may_be_live(options) and (error := own_error(model, forward, call)):
                    raise error from None
                if options.capture == TRACE:
                    raise
                reason = refusal.reason
        check_options(options, name_of(model), reason)
        step = _Live(rehearse(model, forward, call))
    if options.capture != LIVE:
        note_live(model, reason, options)
    return work(step)


def _trace(model: nn.Module, forward: Any, call: Call, options: Options) -> CapturedCall:
    name = name_of(model)
    check_traceable(model)
    with torch.enable_grad():
        capture = Capture(traced_forward(forward, options.drop_logits), name, is_strict=may_be_live(options))
        if doubt := Surroundings(model, minds_lazy=False).doubt({}):  # planning builds them, whichever way
            capture.weigh(doubt)

        def captured(trace: Trace, given: Sequence[Any]) -> CapturedCall:
            if options.exact:
                capture.require_exact(trace)
            return CapturedCall.of(name, trace, given, call, options.exact, options.arena)

        return capture.peek(captured, *call)


class _Traced:
    capture = TRACE

    def __init__(self, captured: CapturedCall) -> None:
        self.captured = captured

    def problem(self) -> Problem:
        is_on_gpu = hardware(self.captured.graph.device).is_asynchronous
        return self.safe_problem() if is_on_gpu else self.captured.problem({})

    def safe_problem(self) -> Problem:
        return safe_problem(self.captured, {})

    def tight_problem(self, options: Options) -> tuple[Problem, Eager]:
        return tight_problem(self.captured.releasing(), options)

    def eager(self) -> Eager:
        return Eager.of(self.captured)

    def eager_peak_bytes(self) -> int:
        graph, name, profiler = self.captured.graph, self.captured.name, self.captured.profiler
        every = {(node.name, variant.name) for node in graph.nodes for variant in node.variants}
        return eager_cost(build_problem(graph, name, profiler, only=every, estimate=True)).peak_bytes

    def schedule(self, options: Options) -> Schedule:
        return make_schedule(self.captured, options)

    def schedule_within(self, account: Account, options: Options) -> Schedule:
        account.meet(self.captured.graph.device, self.captured.arguments)
        return schedule_within(self.captured, options, account.allowance())

    def with_origin(self, problem: Problem, options: Options) -> Problem:
        return replace(problem, origin=origin_of(self.captured, self.eager(), options, {}))


class _Live:
    capture = LIVE

    def __init__(self, call: LiveCall) -> None:
        self._call = call

    def problem(self) -> Problem:
        return self._call.problem(Room())

    safe_problem = problem

    def tight_problem(self, options: Options) -> tuple[Problem, Eager]:
        return self._call.releasing().problem(Room()), self._call.eager

    def eager(self) -> Eager:
        return self._call.eager

    def eager_peak_bytes(self) -> int:
        return self._call.eager.peak_bytes

    def schedule(self, options: Options) -> Schedule:
        return tried_schedule(self._call, options)

    def schedule_within(self, account: Account, options: Options) -> Schedule:
        account.meet(self._call.device, self._call.weights)
        return solved_within(self._call, options, account.allowance(), tried_schedule)

    def with_origin(self, problem: Problem, options: Options) -> Problem:
        return replace(problem, origin=self._call.origin(problem, options))
