"""Guesses, at a model's first call, which sizes of its inputs will change.

Dynamo makes a size a symbol once it has seen it change, which takes a second trace in the middle of training. A trace
with symbols from the start spares that wait, but takes about twice as long as one without. A wrong guess costs only
time.
"""

from collections.abc import Callable
from typing import Any

import torch

from .._torch import private

_ROUND = 64


class Foresight:
    """If the user `has_declared` a largest batch, there will be smaller ones."""

    def __init__(self, has_declared: Callable[[], bool]) -> None:
        self._has_declared, self.was_used = has_declared, False

    def changing_dims(self, call: Any, tensor: torch.Tensor) -> set[int]:
        """The length of tokens and of what goes with them, and the size of a batch if one was declared."""
        leaves = (leaf for leaf in (tensor, *private.tree_leaves(call)) if isinstance(leaf, torch.Tensor))
        is_sequence = not tensor.is_nested and any(
            _is_tokens(leaf) and leaf.shape == tensor.shape[:2] for leaf in leaves
        )
        dims = {1} if is_sequence and (self._has_declared() or not _is_round(tensor.shape[1])) else set()
        dims |= {0} if self._has_declared() and tensor.ndim and not tensor.is_nested else set()
        self.was_used |= bool(dims)
        return dims


def _is_tokens(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 2 and not (tensor.is_nested or tensor.is_floating_point() or tensor.is_complex())


def _is_round(length: int) -> bool:
    """Such a length was chosen, by packing or by padding to a maximum, and is likely to stay."""
    return length % _ROUND == 0 or length.bit_count() == 1
