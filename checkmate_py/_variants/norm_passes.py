"""Batch norm's two passes over a float32 tensor on the CPU: the sums for each channel, and the result.

PyTorch's kernel for contiguous tensors sums without vector instructions. Its kernel for channels-last sums in single
precision throughout, which moves a mean near zero by far more than rounding does. Here only a few numbers at a time
are added in single precision, and those sums in double.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.jit import jit
from . import threads
from .arrays import flat_array

_RUN = 256


def matrix(tensor: Tensor) -> tuple[np.ndarray, bool]:
    """Rows that each hold one channel of a sample or, if the flag is set, every channel at one place."""
    channels, space = tensor.shape[1], math.prod(tensor.shape[2:])
    across = space == 1 or not tensor.is_contiguous()
    return flat_array(tensor).reshape(-1, channels if across else space), across


@jit(fastmath={"contract"})
def _add_across(a: Any, b: Any, a_shift: Any, b_shift: Any, sums: Any, products: Any) -> None:
    n = len(a) // 4
    for r in range(n):  # a row from each quarter: four steady streams suit the prefetcher
        a0, a1, a2, a3 = a[r], a[r + n], a[r + 2 * n], a[r + 3 * n]
        b0, b1, b2, b3 = b[r], b[r + n], b[r + 2 * n], b[r + 3 * n]
        for i in range(len(a0)):
            p, q = a_shift[i], b_shift[i]
            sums[i] += (a0[i] + a1[i]) + (a2[i] + a3[i])
            first = (a0[i] - p) * (b0[i] - q) + (a1[i] - p) * (b1[i] - q)
            products[i] += first + (a2[i] - p) * (b2[i] - q) + (a3[i] - p) * (b3[i] - q)
    for r in range(4 * n, len(a)):
        for i in range(len(sums)):
            sums[i] += a[r, i]
            products[i] += (a[r, i] - a_shift[i]) * (b[r, i] - b_shift[i])


@jit(fastmath={"reassoc", "contract"})
def _add_along(a: Any, b: Any, a_shift: Any, b_shift: Any, sums: Any, products: Any) -> None:
    for r in range(len(a)):
        k = r % len(sums)
        p, q = a_shift[k], b_shift[k]
        for start in range(0, a.shape[1], _RUN):
            left, right = a[r][start : start + _RUN], b[r][start : start + _RUN]
            total = product = np.float32(0)
            for i in range(len(left)):
                total += left[i]
                product += (left[i] - p) * (right[i] - q)
            sums[k] += total
            products[k] += product


def table(x: Tensor, rows: int, dtype: torch.dtype) -> np.ndarray:
    """Zeros with a column for each channel. They come from torch's allocator, so that they are measured."""
    return flat_array(x.new_zeros(rows * x.shape[1], dtype=dtype)).reshape(rows, -1)


def _parts(tensor: Tensor, rows: np.ndarray, across: bool) -> list[slice]:
    return threads.parts(len(rows), 1 if across else tensor.shape[1], rows.nbytes)


def channel_sums(a: Tensor, b: Tensor, a_shift: np.ndarray, b_shift: np.ndarray) -> np.ndarray:
    """For each channel, the sums of a and of (a - a_shift) * (b - b_shift). The shifts prevent cancellation."""
    left, across = matrix(a)
    right, add, parts = left if b is a else matrix(b)[0], _add_across if across else _add_along, _parts(a, left, across)
    sums = table(a, 2 * len(parts), torch.float64).reshape(len(parts), 2, -1)
    threads.run_all(
        [partial(add, left[part], right[part], a_shift, b_shift, *own) for part, own in zip(parts, sums, strict=True)]
    )
    for own in sums[1:]:
        sums[0] += own
    return sums[0]


@jit(fastmath={"contract"})
def _mix(first: Any, second: Any, out: Any, across: bool, factors: Any) -> None:
    """`first` is None for `out` itself, so that the loop is vectorized."""
    a, b, mean, c = factors[0], factors[1], factors[2], factors[3]
    for row in range(len(out)):
        into, k = out[row], row % len(a)
        if across:
            for i in range(len(into)):
                y = (into[i] if first is None else first[row, i]) * a[i] + b[i]
                into[i] = y if second is None else y + (second[row, i] - mean[i]) * c[i]
        else:
            a_k, b_k, mean_k, c_k = a[k], b[k], mean[k], c[k]
            for i in range(len(into)):
                y = (into[i] if first is None else first[row, i]) * a_k + b_k
                into[i] = y if second is None else y + (second[row, i] - mean_k) * c_k


def combine(first: Tensor, second: Tensor | None, out: Tensor, factors: np.ndarray) -> None:
    """out = first * a + b + (second - mean) * c, where `factors` has a, b, mean and c for each channel."""
    into, across = matrix(out)
    one = None if first.data_ptr() == out.data_ptr() else matrix(first)[0]
    other = None if second is None else matrix(second)[0]

    def mix(part: slice) -> None:
        _mix(None if one is None else one[part], None if other is None else other[part], into[part], across, factors)

    threads.run_all([partial(mix, part) for part in _parts(out, into, across)])
