"""How far one tensor is from another."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK = 2**18  # elements, so that no large tensor is copied to double precision whole
_TINY = 1e-30


def is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


class Distance(NamedTuple):
    """Of one tensor from another, as shares of the other's size."""

    whole: float
    along: float  # the part of the difference that is a multiple of the other tensor, as a wrong factor gives


SAME, UNLIKE = Distance(0.0, 0.0), Distance(math.inf, math.inf)


def distance(got: Tensor | None, want: Tensor, gain: float = 1.0) -> Distance:
    """Of `got / gain` from `want`, by the norm. It is `UNLIKE` for other shapes, dtypes, integers, NaNs or infinities.

    A few wrong elements would be lost in a norm, so the whole is at least half the distance by the largest elements.
    """
    if got is None or (got.shape, got.dtype) != (want.shape, want.dtype):
        return UNLIKE
    got, want = got.to_dense(), want.to_dense()
    if not is_continuous(want):
        return SAME if torch.equal(got, want) else UNLIKE
    if not want.numel() or (gain == 1 and torch.equal(got, want)):
        return SAME
    products, largest = [], []
    for ours, theirs in zip(got.flatten().split(_CHUNK), want.flatten().split(_CHUNK), strict=True):
        ours, theirs = widened(ours), widened(theirs)
        pair = torch.stack([ours / gain - theirs, theirs])
        if not pair.sum().isfinite():
            pair[0, (ours == theirs) | (ours.isnan() & theirs.isnan())] = 0
            if not pair[0].isfinite().all():
                return UNLIKE
            pair.nan_to_num_(0, 0, 0)
        products.append(torch.stack([torch.vdot(pair[a], pair[b]) for a, b in ((0, 0), (0, 1), (1, 1))]))
        largest.append(pair.abs().amax(1))
    squared, shared, size = torch.stack(products).sum(0).abs().tolist()
    worst, top = torch.stack(largest).amax(0).tolist()
    whole = max(worst / max(top, _TINY) / 2, math.sqrt(squared / max(size, _TINY**2)))
    return Distance(whole, min(whole, shared / max(size, _TINY**2)))
