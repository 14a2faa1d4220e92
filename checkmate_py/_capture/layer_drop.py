"""Lets `if torch.rand([]) < 0` be traced.

Speech and translation models ask that before each layer, even with LayerDrop switched off. It looks like a branch
on a tensor's value, though no draw can take it. The draw itself stays, so the generator moves as in eager.
"""

import threading
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._torch import private

_thread = threading.local()


class NeverBelowZero(TorchFunctionMode):
    """Create it inside the traced function."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compares = function is torch.Tensor.__lt__ or function is torch.Tensor.lt or function is torch.lt
        if compares and isinstance(args[1], int | float) and args[1] <= 0 and _is_fresh_draw(args[0]):
            return False
        return function(*args, **(kwargs or {}))


def _is_fresh_draw(tensor: torch.Tensor) -> bool:
    """Dynamo's graph is asked, because in torch 2.11 a mode does not see the draw."""
    private.comptime(_look_at_graph)
    return tensor.ndim == 0 and _was_fresh()


def _look_at_graph(context: Any) -> None:
    node = context.get_local("tensor").as_proxy().node
    _thread.is_fresh = node.target is torch.rand and not node.users  # any use could have changed it


@torch.compiler.assume_constant_result
def _was_fresh() -> bool:
    return bool(_thread.is_fresh)
