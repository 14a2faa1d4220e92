"""Lets `if torch.rand([]) < 0` be traced.

Speech and translation models ask that before each layer, even with LayerDrop switched off. It looks like a branch
on a tensor's value, though no draw can take it. The draw itself stays, so the generator moves as in eager.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class NeverBelowZero(TorchFunctionMode):
    """Create it inside the traced function."""

    def __init__(self) -> None:
        super().__init__()
        self.drawn: Any = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compares = function is torch.Tensor.__lt__ or function is torch.Tensor.lt or function is torch.lt
        if compares and args[0] is self.drawn and isinstance(args[1], int | float) and args[1] <= 0:
            return False
        result = function(*args, **(kwargs or {}))
        # Only straight after the draw: anything in between could have changed it.
        self.drawn = result if function is torch.rand and result.ndim == 0 else None
        return result
