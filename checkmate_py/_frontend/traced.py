"""The engine that traces `forward` whole with Dynamo, and runs its schedule as generated code."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from .._capture import Capture, Doubt, Foresight, Trace, check_traceable
from .._core.errors import CannotTrace
from .._core.problem import Problem, Step
from .._core.schedule import TRACE, Schedule
from .._execute import Arena, Program, Rerun, run_step
from .._graph import Graph, Ref
from .._planning.captured import Call, CapturedCall
from .._planning.options import Options
from .._planning.passes import Need
from .._planning.planner import Planner
from .._planning.resize import Fit, Resizer
from .._sharing.arena import plan_arena
from .._torch import private
from .functions import name_of
from .surroundings import Surroundings

_MOST_SHAPES = 512  # whose programs are kept
_UNCHECKED_ON = {"cuda"}  # where the host's time counts, layouts that were measured are not checked at every step


class _Known(NamedTuple):
    """What holds for a trace at every shape. `chosen` is the trace, or the one that stands in for it."""

    chosen: Trace
    resizer: Resizer
    draws: bool
    reads_own_writes: bool  # to a buffer or an input


class _Ready(NamedTuple):
    """The first of `programs` that may run with the weights as they are is the one that does."""

    programs: list[Program]
    returned: list[Any]
    schedule: Schedule
    known: _Known
    need: Need

    def program_for(self, inputs: list[Any]) -> Program | None:
        return next((program for program in self.programs if program.may_run(inputs)), None)


def traced_forward(forward: Callable[..., Any], drop_logits: bool) -> Callable[..., Any]:
    def without_logits(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if isinstance(output, Mapping) and output.get("loss") is not None:
            rest: Any = {key: item for key, item in output.items() if key != "logits"}
            return type(output)(**rest)
        return output

    return without_logits if drop_logits else forward


def may_be_live(options: Options) -> bool:
    return options.capture == "auto" and not (options.arena or options.drop_logits)


class TracedEngine:
    def __init__(self, module: nn.Module, forward: Callable[..., Any], planner: Planner, is_frozen: bool) -> None:
        check_traceable(module)
        self.schedule: Schedule | None = None
        self.unmet_needs: set[str] = set()  # of backward passes that had to rerun forward
        self._may_rerun = planner.options.capture != TRACE and not is_frozen
        self._module, self._name, self._planner, self._arena = module, name_of(module), planner, Arena()
        is_strict = may_be_live(planner.options) and not (is_frozen or planner.trusts_traces)
        forward = traced_forward(forward, planner.options.drop_logits)
        # With symbols a few ops are traced in another form, which may round otherwise and fit no stored schedule.
        is_free = not (is_frozen or planner.options.exact or planner.schedules)
        foresight = Foresight(lambda: planner.largest is not None) if is_free else None
        self._capture = Capture(forward, name_of(module), is_frozen, is_strict, foresight)
        self._surroundings = None if is_frozen else Surroundings(module)
        self._programs: dict[tuple[Trace, tuple[int, ...]], _Ready] = {}
        self._traces: dict[Trace, _Known] = {}
        self._building = threading.RLock()  # all shapes of a trace share its graphs and plans

    def doubt(self) -> Doubt | None:
        """About a call that is made now. It need not hold for the next."""
        return self._surroundings.doubt(self._capture.modules) if self._surroundings else None

    def run(self, call: Call) -> Any:
        if doubt := self.doubt():
            self._capture.weigh(doubt)
        return self._capture(partial(self._run, call), *call)

    def prepare(self, call: Call) -> None:
        self._capture.peek(partial(self._ready, call), *call)

    def listings(self) -> list[str]:
        return [program.listing() for ready in self._programs.values() for program in ready.programs]

    def forget(self) -> None:
        self._programs.clear()
        self._traces.clear()

    def release(self) -> None:
        self._arena.clear()

    def _ready(self, call: Call, trace: Trace, arguments: Sequence[Any]) -> _Ready:
        key = trace, trace.sizes(arguments)
        ready, account = self._programs.pop(key, None), self._planner.account
        if ready is None or (account and not account.allowance().admits(ready.need)):
            with self._building:
                ready = self._build(call, trace, arguments)
        self._programs[key], self.schedule = ready, ready.schedule
        if len(self._programs) > _MOST_SHAPES:
            del self._programs[next(iter(self._programs))]
        return ready

    def _run(self, call: Call, trace: Trace, arguments: Sequence[Any], modes: list[Any]) -> list[Any]:
        ready = self._ready(call, trace, arguments)
        _check_not_aliased(trace, arguments)
        inputs = [*arguments, *trace.constants]
        if (program := ready.program_for(inputs)) is None:  # only steps that were solved elsewhere have no safe ones
            captured = self._captured(call, trace, arguments)[1]
            self._planner.plan_safely(captured, ready.schedule, self._mode(captured.graph.device))
            self.forget()
            program = (ready := self._ready(call, trace, arguments)).program_for(inputs)
        assert program is not None
        rerun = None
        if self._may_rerun:
            function, device = None if ready.known.reads_own_writes else trace.function, program.graph.device
            rerun = Rerun(function, arguments, trace.written, device, ready.known.draws, self.unmet_needs.add)
        ticket = self._planner.begin_pass(self._name, program.graph.device, ready.need)
        with private.modes_put_back(modes):
            outputs = iter(run_step(program, inputs, self._arena, rerun, trace.feeds, ticket))
        return [next(outputs) if isinstance(item, Ref) else item for item in ready.returned]

    def _build(self, call: Call, trace: Trace, arguments: Sequence[Any]) -> _Ready:
        self._arena.clear()
        known = self._traces.get(trace)
        if known and (fit := known.resizer.fit(call, arguments)):
            return self._fitted(fit, known)
        planner, (chosen, captured) = self._planner, self._captured(call, trace, arguments)
        mode = self._mode(captured.graph.device)
        if not known or known.chosen is not chosen:
            names = {node.name.rstrip("_0123456789") for node in captured.graph.nodes}
            draws = "generator_state" in names or any(node.follows for node in captured.graph.nodes)
            known = _Known(chosen, Resizer(planner, chosen, captured, mode), draws, "snapshot" in names)
            self._traces[trace] = known
            if planner.may_resize(captured) and (fit := known.resizer.fit(call, arguments)):
                return self._fitted(fit, known)
        schedule = planner.schedule_for(captured, mode)
        graph, is_unchecked = captured.rewritten(schedule.rewrites), captured.graph.device.type in _UNCHECKED_ON
        if captured.arena:
            problem, budget_bytes = captured.problem_of(schedule), schedule.solution.budget_bytes
            programs = [_in_arena(graph, problem, steps, budget_bytes) for steps in schedule.step_lists]
        else:
            conforming = captured.conforming(schedule) if is_unchecked else ()
            programs = [Program(graph, steps, conforming) for steps in schedule.step_lists]
        if trace.symbols:
            known.resizer.prepare(call, captured, schedule, is_unchecked)
        return _Ready(programs, captured.returned, schedule, known, planner.need(captured, schedule))

    def _fitted(self, fit: Fit, known: _Known) -> _Ready:
        shape, graph = fit.shape, fit.shape.sized.graph
        if self._planner.options.arena:
            graph, problem = shape.bind(graph), fit.problem()
            programs = [_in_arena(graph, problem, steps, fit.budget_bytes) for steps in fit.plan.step_lists]
        else:
            programs = [shape.program(steps, graph.device.type in _UNCHECKED_ON) for steps in fit.plan.step_lists]
        return _Ready(programs, shape.bind(shape.sized.returned), fit.schedule, known, fit.need)

    def _captured(self, call: Call, trace: Trace, arguments: Sequence[Any]) -> tuple[Trace, CapturedCall]:
        """The trace with the fakes' strides stands in where only it has a schedule."""
        options = self._planner.options
        if options.exact:
            self._capture.require_exact(trace)
        captured = CapturedCall.of(self._name, trace, arguments, call, options.exact, options.arena)
        if self._planner.account:
            self._planner.account.meet(captured.graph.device, captured.arguments)
        if trace.as_faked and not options.exact and self._planner.schedules and not self._has_schedule_for(captured):
            faked = CapturedCall.of(self._name, trace.as_faked, arguments, call, arena=options.arena)
            if self._has_schedule_for(faked):
                return trace.as_faked, faked
        return trace, captured

    def _mode(self, device: torch.device) -> Hashable:
        autocast = torch.is_autocast_enabled(device.type) and str(torch.get_autocast_dtype(device.type))
        flags = (*(m.training for m in self._module.modules()), *(p.requires_grad for p in self._module.parameters()))
        return device.type, autocast, flags

    def _has_schedule_for(self, captured: CapturedCall) -> bool:
        margin = self._planner.options.settings.margin
        return any(captured.holds(schedule, margin) for schedule in self._planner.covering(captured))


def _in_arena(graph: Graph, problem: Problem, steps: Sequence[Step], budget_bytes: int) -> Program:
    variants = {(node.name, variant.name): variant for node in graph.nodes for variant in node.variants}

    def can_place(at: int, value: str) -> bool:
        return any(new.name == value for _, new in variants[steps[at]].updates)

    plan = plan_arena(problem, steps, budget_bytes, can_place)
    return Program(graph, steps, (), plan.nbytes, plan.offsets)


def _check_not_aliased(trace: Trace, arguments: Sequence[Any]) -> None:
    """The trace gives each input its own storage, which matters only for those that the model writes."""
    if not trace.written:
        return
    storages = private.storage_keys(arguments)
    written = {storages[source] for source in trace.written if source < len(arguments)}
    if sum(key in written for key in storages) > len(written):
        why = "changes a buffer or an input in place that shares its memory with another"
        advice = "Give each its own memory with clone(), or call optimize on a submodule."
        raise CannotTrace(f"The model {why}. {advice}", f"it {why}")
