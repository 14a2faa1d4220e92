"""What stands in for a module's `forward` once it is optimized."""

import copy
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._core.errors import CannotTrace
from .._planning.captured import Call
from .._planning.options import note_not_fused
from .._planning.planner import Planner, planner_from_data, planner_to_data
from .._torch.private_dynamo import compile_again, is_exporting, never_a_first_frame, watching_frames
from .checkpoints import plain_layers, switchable
from .compiled import compiled_frame, obstacle
from .engine import Engine, is_capturing, is_recording, start_engine
from .functions import name_of
from .limits import Largest, prepare_within_limits, run_within_limits
from .live import own_error

_NOT_IN_A_GRAPH = (
    "checkmate_py runs this module by its own schedule, which cannot be part of a larger graph. Leave out "
    "fullgraph=True, or call optimize on the whole model."
)


class PlannedForward:
    """`own_forward` is what the module had as an instance attribute before, if anything.

    Saved models name this class. See `_old_paths` before moving it.
    """

    is_frozen = False
    _has_met_compile = False

    def __init__(
        self,
        module: nn.Module,
        planner: Planner,
        own_forward: Callable[..., Any] | None,
        largest: Largest | None = None,
    ) -> None:
        self.module, self.planner, self.own_forward, self.largest = module, planner, own_forward, largest
        self.engine: Engine | None = None  # until the first call, a framework may still change the module
        self.is_bypassed, self._switchable = False, list[nn.Module]()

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

    def __getstate__(self) -> dict[str, Any]:
        """The schedules are stored as plain data. A loaded model starts an engine of its own."""
        state = {"module": self.module, "planner": planner_to_data(self.planner), "own_forward": self.own_forward}
        return state | ({"largest": self.largest.call} if self.largest else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        planner, largest = (
            planner_from_data(state["planner"]),
            Largest(state["largest"]) if "largest" in state else None,
        )
        PlannedForward.__init__(self, state["module"], planner, state["own_forward"], largest)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PlannedForward":
        planner, largest = self.planner.copy(), self.largest and Largest(self.largest.call)
        return type(self)(copy.deepcopy(self.module, memo), planner, copy.deepcopy(self.own_forward, memo), largest)

    def install(self) -> None:
        vars(self.module)["forward"] = self
        if "train" not in vars(self.module) or _watcher(self.module):
            vars(self.module)["train"] = self.train
        compile_again(self.module)

    def remove(self) -> None:
        if self.planner.account:
            self.planner.account.hooks.remove()
        if self.own_forward is None:
            del vars(self.module)["forward"]
        else:
            vars(self.module)["forward"] = self.own_forward
        if _watcher(self.module):
            del vars(self.module)["train"]
        compile_again(self.module)

    def train(self, *args: Any, **kwargs: Any) -> nn.Module:
        """The module's own. A trainer calls it before its first step. Saved models name this method."""
        self.stay_in_charge()
        return type(self.module).train(self.module, *args, **kwargs)

    def stay_in_charge(self) -> None:
        """TRL and Liger give the module a new `forward`, which need not call this one. It is planned instead."""
        forward = vars(self.module).get("forward")
        if inspect.ismethod(forward) and forward.__self__ is self.module and _beneath(forward) is None:
            self.is_bypassed, self.engine = True, None
            PlannedForward(self.module, self.planner, forward, self.largest and Largest(self.largest.call)).install()

    @never_a_first_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            is_eager, is_compiled = self._is_eager(args, is_capturing()), True
        else:
            is_eager, is_compiled = self._is_eager_now(args), bool(watching_frames())
            if is_compiled:
                compiled_frame()
        return self._as_eager(args, kwargs) if is_eager else self._run((args, kwargs), is_compiled)

    def _is_eager(self, args: tuple[Any, ...], is_part: bool) -> bool:
        return not torch.is_grad_enabled() or self.is_bypassed or is_part or is_being_converted(args)

    @torch.compiler.disable
    def _is_eager_now(self, args: tuple[Any, ...]) -> bool:
        return self._is_eager(args, is_recording())

    def _as_eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.own_forward is not None:
            return self.own_forward(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    @torch.compiler.disable(reason=_NOT_IN_A_GRAPH)
    def _run(self, call: Call, is_compiled: bool = False) -> Any:
        if is_compiled and not (self._has_met_compile or self.planner.options.fuses):
            self._meet_compile()
        if self.planner.account is None and self.largest is None:
            return self._with_engine(call, lambda engine: engine.run(call))
        return self._with_engine(
            call, lambda engine: run_within_limits(self.module, engine, self.planner, call, self.largest)
        )

    def _meet_compile(self) -> None:
        self._has_met_compile = True
        if reason := obstacle(self.module, self.planner):
            note_not_fused(name_of(self.module), reason)
        else:
            self.planner.start_fusing()
            self.engine, self.largest = None, self.largest and Largest(self.largest.call)

    def prepare(self, call: Call) -> None:
        """Plan for the call, and leave it unmade."""
        self._with_engine(call, lambda engine: prepare_within_limits(self.module, engine, self.planner, call))

    def _with_engine(self, call: Call, work: Callable[[Engine], Any]) -> Any:
        engine = self._started()
        with plain_layers(self.module, self._switchable):
            try:
                return work(engine)
            except CannotTrace:
                if (error := own_error(self.module, self.__wrapped__, call)) is None:
                    raise
                raise error from None

    def _started(self) -> Engine:
        if self.engine is None:
            self.engine = start_engine(self.module, self.__wrapped__, self.planner, self.is_frozen)
            self._switchable = switchable(self.module)
        return self.engine


def is_being_converted(args: tuple[Any, ...]) -> bool:
    """Whether `torch.export`, `torch.jit.trace` or `torch.fx` is reading the model. They get its own `forward`."""
    return is_exporting() or torch.jit.is_tracing() or any(isinstance(a, torch.fx.Proxy) for a in args)


def own_forward_of(module: nn.Module) -> Callable[..., Any] | None:
    """A TorchScript module's class has no `forward` that could be called in its place."""
    return module.forward if isinstance(module, torch.jit.ScriptModule) else vars(module).get("forward")


def planned_forwards(model: nn.Module) -> list[PlannedForward]:
    """Those of the model and its submodules, also beneath a framework's wrappers."""
    found = []
    for module in model.modules():
        if watcher := _watcher(module):
            watcher.stay_in_charge()
        if (forward := _beneath(vars(module).get("forward"))) is not None:
            found.append(forward)
    return found


def _beneath(forward: Any) -> PlannedForward | None:
    while forward is not None and not isinstance(forward, PlannedForward):
        forward = getattr(forward, "__wrapped__", None)
    return forward


def _watcher(module: nn.Module) -> PlannedForward | None:
    owner = getattr(vars(module).get("train"), "__self__", None)
    return owner if isinstance(owner, PlannedForward) else None


def engines(model: nn.Module) -> list[Engine]:
    return [forward.engine for forward in planned_forwards(model) if forward.engine]
