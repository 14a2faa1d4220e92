"""The memory that a model keeps between steps when `arena=True`."""

import torch
from torch import Tensor

from .._graph import Layout


class Arena:
    """Keeps one block. A forward that finds it in use, as a second one before backward does, gets its own."""

    def __init__(self) -> None:
        self._idle: list[Tensor] = []

    def take(self, nbytes: int, device: torch.device) -> Tensor:
        """A block of another size would break the budget that it was planned for, and is let go first."""
        idle, self._idle = self._idle, []
        try:
            block = idle.pop()  # atomic, so two threads never get the same block
            if (len(block), block.device) == (nbytes, device):
                return block
            del block
        except IndexError:
            pass
        return torch.empty(nbytes, dtype=torch.uint8, device=device)

    def give_back(self, block: Tensor) -> None:
        self._idle = [block]

    def clear(self) -> None:
        self._idle = []


def place(block: Tensor, offset: int, layout: Layout) -> Tensor:
    return block[offset : offset + layout.nbytes].view(layout.dtype).as_strided(layout.size, layout.stride)
