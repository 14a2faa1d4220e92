"""What stands in for a module's `forward` once it is optimized."""

import copy
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from . import _torch_private as private
from ._capture import Capture, Trace, check_traceable, is_capturing
from ._case import Case
from ._errors import CheckmateError
from ._execute import Arena, Program, run_step
from ._graph import Ref
from ._planner import Planner
from ._problem import Step
from ._schedule import Schedule
from ._sharing.arena import plan_arena

_MOST_SHAPES = 512  # whose programs are kept
_UNCHECKED_ON = {"cuda"}  # where the host's time counts, layouts that were measured are not checked at every step


class _Ready(NamedTuple):
    """The first of `programs` that may run with the weights as they are is the one that does."""

    programs: list[Program]
    returned: list[Any]
    schedule: Schedule


def traced_forward(forward: Callable[..., Any], drop_logits: bool) -> Callable[..., Any]:
    def without_logits(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if isinstance(output, Mapping) and output.get("loss") is not None:
            rest: Any = {key: item for key, item in output.items() if key != "logits"}
            return type(output)(**rest)
        return output

    return without_logits if drop_logits else forward


class PlannedForward:
    """`own_forward` is what the module had as an instance attribute before, if anything."""

    is_frozen = False

    def __init__(self, module: nn.Module, planner: Planner, own_forward: Callable[..., Any] | None) -> None:
        self.module, self.planner, self.own_forward = module, planner, own_forward
        self.programs: dict[tuple[Trace, tuple[int, ...]], _Ready] = {}
        self.latest: _Ready | None = None
        self.is_bypassed = False
        self.arena = Arena()
        self._capture: Capture | None = None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own_forward or types.MethodType(type(self.module).forward, self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        """Frameworks read these from `model.forward`."""
        if name in ("__name__", "__qualname__", "__code__", "__annotations__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy keeps the schedules, and traces again."""
        return type(self), (self.module, self.planner, self.own_forward)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PlannedForward":
        planner = self.planner.copy()
        return type(self)(copy.deepcopy(self.module, memo), planner, copy.deepcopy(self.own_forward, memo))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or self.is_bypassed or (torch.compiler.is_compiling() and is_capturing()):
            if self.own_forward is not None:
                return self.own_forward(*args, **kwargs)
            return type(self.module).forward(self.module, *args, **kwargs)
        return self._call_planned(args, kwargs)

    @torch.compiler.disable  # the user's own torch.compile must not trace through the schedule
    def _call_planned(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._captured()(partial(self._run, (args, kwargs)), args, kwargs)

    def _captured(self) -> Capture:
        if self._capture is None:
            check_traceable(self.module)
            forward = traced_forward(self.__wrapped__, self.planner.options.drop_logits)
            self._capture = Capture(forward, type(self.module).__name__, self.is_frozen)
        return self._capture

    def _ready(self, call: tuple[Any, Any], trace: Trace, arguments: Sequence[Any]) -> _Ready:
        key = trace, trace.sizes(arguments)
        ready = self.programs[key] = self.latest = self.programs.pop(key, None) or self._prepare(call, trace, arguments)
        if len(self.programs) > _MOST_SHAPES:
            del self.programs[next(iter(self.programs))]
        return ready

    def _run(self, call: tuple[Any, Any], trace: Trace, arguments: Sequence[Any], modes: list[Any]) -> list[Any]:
        ready = self._ready(call, trace, arguments)
        programs, returned, inputs = ready.programs, ready.returned, [*arguments, *trace.constants]
        _check_not_aliased(trace, arguments)
        program = next((program for program in programs if program.may_run(inputs)), None)
        if program is None:
            raise CheckmateError(
                "The schedule divides by a norm's scale that is now near zero, and has no safe steps. Plan again."
            )
        with private.modes_put_back(modes):
            outputs = iter(run_step(program, inputs, self.arena))
        return [next(outputs) if isinstance(item, Ref) else item for item in returned]

    def _prepare(self, call: tuple[Any, Any], trace: Trace, arguments: Sequence[Any]) -> _Ready:
        options = self.planner.options
        case = Case.of(type(self.module).__name__, trace, arguments, call, options.exact, options.arena)
        self.arena.clear()
        kind = case.graph.device.type
        autocast = torch.is_autocast_enabled(kind) and str(torch.get_autocast_dtype(kind))
        flags = (*(m.training for m in self.module.modules()), *(p.requires_grad for p in self.module.parameters()))
        schedule = self.planner.schedule_for(case, (kind, autocast, flags))
        return _Ready([_program(case, schedule, steps) for steps in schedule.step_lists], case.returned, schedule)


def _program(case: Case, schedule: Schedule, steps: Sequence[Step]) -> Program:
    graph = case.shaped(schedule.rewrites)
    if not case.arena:
        return Program(graph, steps, case.conforming(schedule) if graph.device.type in _UNCHECKED_ON else ())
    calls = {(node.name, call.name): call for node in graph.nodes for call in node.calls}

    def can_place(at: int, value: str) -> bool:
        return any(new.name == value for _, new in calls[steps[at]].updates)

    plan = plan_arena(case.problem_of(schedule), steps, schedule.solution.budget_bytes, can_place)
    return Program(graph, steps, (), plan.nbytes, plan.offsets)


def planned_forwards(model: nn.Module) -> list[PlannedForward]:
    """Those of the model and its submodules, also beneath a framework's wrappers."""
    found = []
    for module in model.modules():
        forward = vars(module).get("forward")
        while forward is not None and not isinstance(forward, PlannedForward):
            forward = getattr(forward, "__wrapped__", None)
        if forward is not None:
            found.append(forward)
    return found


def _check_not_aliased(trace: Trace, arguments: Sequence[Any]) -> None:
    """The trace gives each input its own storage, which matters only for those that the model writes."""
    if not trace.written:
        return
    storages = private.storage_keys(arguments)
    written = {storages[source] for source in trace.written if source < len(arguments)}
    if sum(key in written for key in storages) > len(written):
        raise CheckmateError(
            "The model changes a buffer or an input in place that shares its memory with another. "
            "Give each its own memory with clone(), or call optimize on a submodule."
        )
