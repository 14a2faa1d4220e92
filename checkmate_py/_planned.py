"""What stands in for a module's `forward` once it is optimized."""

import copy
import inspect
import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from . import _torch_private as private
from ._capture import Capture, Trace, is_capturing
from ._errors import CheckmateError
from ._execute import Program, run_step
from ._graph import Ref
from ._planner import Case, Planner


class PlannedForward:
    """`own_forward` is what the module had as an instance attribute before, if anything."""

    def __init__(self, module: nn.Module, planner: Planner, own_forward: Callable[..., Any] | None) -> None:
        self.module, self.planner, self.own_forward = module, planner, own_forward
        self.programs: dict[tuple[Trace, tuple[int, ...]], tuple[Program, list[Any]]] = {}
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
        planner = copy.copy(self.planner)
        planner.schedules = list(planner.schedules)
        return type(self)(copy.deepcopy(self.module, memo), planner, copy.deepcopy(self.own_forward, memo))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or (torch.compiler.is_compiling() and is_capturing()):
            if self.own_forward is not None:
                return self.own_forward(*args, **kwargs)
            return type(self.module).forward(self.module, *args, **kwargs)
        return self._call_planned(args, kwargs)

    @torch.compiler.disable  # the user's own torch.compile must not trace through the schedule
    def _call_planned(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._capture is None:
            self._capture = Capture(self.__wrapped__, type(self.module).__name__)
        return self._capture(partial(self._run, (args, kwargs)), args, kwargs)

    def _run(self, call: tuple[Any, Any], trace: Trace, arguments: Sequence[Any], modes: list[Any]) -> list[Any]:
        key = trace, trace.sizes(arguments)
        if key not in self.programs:
            case = Case.of(type(self.module).__name__, trace, arguments, call, self.planner.options.exact)
            self.programs[key] = Program(case.graph, self.planner.schedule_for(case).steps), case.returned
        program, returned = self.programs[key]
        _check_not_aliased(trace, arguments)
        with private.modes_put_back(modes):
            outputs = iter(run_step(program, [*arguments, *trace.constants]))
        return [next(outputs) if isinstance(item, Ref) else item for item in returned]


def _check_not_aliased(trace: Trace, arguments: Sequence[Any]) -> None:
    """The trace gives each input its own storage, which matters only for those that the model writes."""
    if not trace.written:
        return
    storages = [private.storage_key(item) if isinstance(item, torch.Tensor) else None for item in arguments]
    written = {storages[source] for source in trace.written if source < len(arguments)}
    if sum(key in written for key in storages) > len(written):
        raise CheckmateError(
            "The model changes a buffer or an input in place that shares its memory with another. "
            "Give each its own memory with clone(), or call optimize on a submodule."
        )
