"""For the nodes whose workspace depends on values: the values that make it largest, which any later step may bring."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .backward import Saved

_MASKS = (torch.bool, torch.uint8)
# CopySlices may hide any of the others.
_SELECTING = ("Index", "MaskedFillBackward1", "MaskedScatter", "MaskedSelect", "CopySlices")
_MAXIMUM = 2  # of a bag's embeddings


def worst_cases(
    node: Any, saved: list[Saved], taken: Sequence[int], source: Sequence[int] | None
) -> Iterator[dict[Saved, int]]:
    """In each, these saved tensors have so many ones, and then zeros. A case may not suit the node, which then raises.

    `taken` is the shape of its first incoming gradient, and `source` that of the last one that it gives.
    """
    name = type(node).__name__
    shapes = {item: item.layout[1] for item in saved if item.layout is not None}
    masks = {item: shapes[item].numel() for item in saved if item.layout is not None and item.layout[0] in _MASKS}
    if masks and name.startswith(_SELECTING):
        yield masks
        if name.startswith(("MaskedScatter", "CopySlices")) and source is not None:
            # No more can be selected than the source has. If that is not used up, the rest is padded in a copy.
            most = min(*masks.values(), math.prod(source) * max(masks.values()) // max(math.prod(taken), 1))
            yield from (dict.fromkeys(masks, count) for count in (0, max(most - 1, 0), most))
    if name.startswith("EmbeddingBag") and getattr(node, "_saved_mode", None) == _MAXIMUM and source and source[0] > 1:
        yield {item: taken[0] for item, shape in shapes.items() if shape == tuple(taken[:1]) and taken[0] > 1}
