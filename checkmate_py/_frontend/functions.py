"""Lets a function be planned as a module is."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from .._core.errors import CheckmateError, brief
from .._torch.private_dynamo import never_a_first_frame

_HOLDER = "_checkmate_module"


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def module_for(target: object) -> nn.Module:
    """The module itself, the one behind an optimized function, or a new one around any other function."""
    if isinstance(target, nn.Module):
        return target
    if not callable(target) or isinstance(target, type):
        raise CheckmateError(f"Expected a torch.nn.Module or a function, found {brief(target)}.")
    return _holder_of(target) or Function(target)


def _holder_of(target: Any) -> Function | None:
    holder, function = getattr(target, _HOLDER, (None, lambda: None))
    return holder if function() is getattr(target, "__func__", target) else None


def bound_to(target: Any) -> tuple[Any, ...]:
    """The `self` of an optimized method, which its module must be passed."""
    return (target.__self__,) if inspect.ismethod(target) and _holder_of(target) else ()


def as_function(holder: Function) -> Callable[..., Any]:
    """A real function, so that it can be a method too."""

    @functools.wraps(holder.function, updated=())
    @never_a_first_frame
    def optimized(*args: Any, **kwargs: Any) -> Any:
        return holder.forward(*args, **kwargs)

    # Another decorator copies the attribute to its own wrapper, which is then a function like any other.
    setattr(optimized, _HOLDER, (holder, weakref.ref(optimized)))
    return optimized


def name_of(module: nn.Module) -> str:
    if not isinstance(module, Function):
        return type(module).__name__
    function = getattr(module.function, "func", module.function)
    return str(getattr(function, "__name__", type(function).__name__))
