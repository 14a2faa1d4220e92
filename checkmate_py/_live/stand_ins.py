"""What stands in for a few of PyTorch's functions while a forward is recorded. Other threads notice nothing."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from .._torch.private_autograd import CHECKPOINT_GENERATOR, never_compiled

_WAYS_OUT = ("data_ptr", "numpy", "__dlpack__")  # how Triton, NumPy and others get at a tensor's memory

_lock, _thread, _users = threading.Lock(), threading.local(), 0


class Listener:
    """`on_exposed` hears of each tensor whose memory is handed to code that the dispatcher does not see."""

    def __init__(self, on_exposed: Callable[[Tensor], None]) -> None:
        self.on_exposed, self.met_checkpoint = on_exposed, False


def listener() -> Listener | None:
    return getattr(_thread, "listener", None)


@contextlib.contextmanager
def standing_in(new: Listener) -> Iterator[None]:
    """The model's own `torch.utils.checkpoint` calls just run their function, since the plan takes their place."""
    global _users
    with _lock:
        _users += 1
        if _users == 1:
            for (owner, name), make in _MAKERS.items():
                _originals[owner, name] = vars(owner).get(name)
                setattr(owner, name, make(getattr(owner, name)))
    outer, _thread.listener = listener(), new
    try:
        yield
    finally:
        _thread.listener = outer
        with _lock:
            _users -= 1
            for (owner, name), original in () if _users else _originals.items():
                delattr(owner, name) if original is None else setattr(owner, name, original)


@functools.cache
def _exposing(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    @never_compiled
    def exposing(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (heard := listener()) is not None:
            heard.on_exposed(tensor)
        return method(tensor, *args, **kwargs)

    return exposing


@functools.cache
def _idle(around: Callable[..., Any]) -> Callable[..., Any]:
    def idle(*args: Any, **kwargs: Any) -> Iterator[None]:
        if (heard := listener()) is None:
            return around(*args, **kwargs)
        heard.met_checkpoint = True
        return (nothing for nothing in [None])

    return idle


@functools.cache
def _direct(reentrant: Any) -> Any:
    class Direct:
        @staticmethod
        def apply(function: Callable[..., Any], keeps_generators: bool, *args: Any) -> Any:
            """Without an input that needs a gradient, the weights inside get none. That must stay so."""
            heard = listener()
            if heard is None or not any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
                return reentrant.apply(function, keeps_generators, *args)
            heard.met_checkpoint = True
            return function(*args)

    return Direct


_MAKERS: dict[tuple[Any, str], Callable[[Any], Any]] = {
    **{(Tensor, name): _exposing for name in _WAYS_OUT},
    (torch.utils.checkpoint, CHECKPOINT_GENERATOR): _idle,
    (torch.utils.checkpoint, "CheckpointFunction"): _direct,
}
_originals: dict[tuple[Any, str], Any] = {}
