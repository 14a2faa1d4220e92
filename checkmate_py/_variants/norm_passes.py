"""Batch norm's two passes over a float32 tensor on the CPU: the sums for each channel, and the result.

PyTorch's kernel for contiguous tensors sums without vector instructions. Its kernel for channels-last sums in single
precision throughout, which moves a mean near zero by far more than rounding does. Here only a few numbers at a time
are added in single precision, and those sums in double.
"""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .._kernels import norm_loops
from . import threads
from .arrays import flat_array


def matrix(tensor: Tensor) -> tuple[np.ndarray, bool]:
    """Rows that each hold one channel of a sample or, if the flag is set, every channel at one place."""
    channels, space = tensor.shape[1], math.prod(tensor.shape[2:])
    across = space == 1 or not tensor.is_contiguous()
    return flat_array(tensor).reshape(-1, channels if across else space), across


def table(x: Tensor, rows: int, dtype: torch.dtype) -> np.ndarray:
    """Zeros with a column for each channel. They come from torch's allocator, so that they are measured."""
    return flat_array(x.new_zeros(rows * x.shape[1], dtype=dtype)).reshape(rows, -1)


def _parts(tensor: Tensor, rows: np.ndarray, across: bool) -> list[slice]:
    return threads.parts(len(rows), 1 if across else tensor.shape[1], rows.nbytes)


def channel_sums(a: Tensor, b: Tensor, a_shift: np.ndarray, b_shift: np.ndarray) -> np.ndarray:
    """For each channel, the sums of a and of (a - a_shift) * (b - b_shift). The shifts prevent cancellation."""
    left, across = matrix(a)
    right, parts = left if b is a else matrix(b)[0], _parts(a, left, across)
    add = norm_loops.add_across if across else norm_loops.add_along
    sums = table(a, 2 * len(parts), torch.float64).reshape(len(parts), 2, -1)
    threads.run_all(
        [partial(add, left[part], right[part], a_shift, b_shift, *own) for part, own in zip(parts, sums, strict=True)]
    )
    for own in sums[1:]:
        sums[0] += own
    return sums[0]


def combine(first: Tensor, second: Tensor | None, out: Tensor, factors: np.ndarray) -> None:
    """out = first * a + b + (second - mean) * c, where `factors` has a, b, mean and c for each channel."""
    into, across = matrix(out)
    one = None if first.data_ptr() == out.data_ptr() else matrix(first)[0]
    other = None if second is None else matrix(second)[0]

    def mix(part: slice) -> None:
        norm_loops.mix(
            None if one is None else one[part], None if other is None else other[part], into[part], across, factors
        )

    threads.run_all([partial(mix, part) for part in _parts(out, into, across)])
