"""Batch norm for float32 on the CPU, compiled: one pass for the sums, and one for the result.

PyTorch's kernel for contiguous tensors sums without vector instructions. Its kernel for channels-last sums in single
precision throughout, which moves a mean near zero by far more than rounding does. Here only a few numbers at a time
are added in single precision, and those sums in double. These kernels use one core, and can work in place.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from .._graph import Layout
from .arrays import flat_array

_RUN = 256


def applies_to(*layouts: Layout) -> bool:
    first = layouts[0]
    dense = first.numel > 0 and (first.is_contiguous or first.is_channels_last)
    return dense and all(x.device.type == "cpu" and x.dtype == torch.float32 and x.same_order(first) for x in layouts)


def _matrix(tensor: Tensor) -> tuple[np.ndarray, bool]:
    """Rows that each hold one channel of a sample or, if the flag is set, every channel at one place."""
    channels, space = tensor.shape[1], tensor[0, 0].numel()
    across = space == 1 or not tensor.is_contiguous()
    return flat_array(tensor).reshape(-1, channels if across else space), across


@numba.njit(cache=True, nogil=True, fastmath={"contract"})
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


@numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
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


def _sums(a: Tensor, b: Tensor, a_shift: Tensor, b_shift: Tensor) -> Tensor:
    """For each channel, the sums of a and of (a - a_shift) * (b - b_shift). The shifts prevent cancellation."""
    (left, across), (right, _) = _matrix(a), _matrix(b)
    shifts = (flat_array(shift.contiguous()) for shift in (a_shift, b_shift))
    sums = a.new_zeros((2, a.shape[1]), dtype=torch.float64)
    (_add_across if across else _add_along)(left, right, *shifts, *map(flat_array, sums))
    return sums


@numba.njit(cache=True, nogil=True, fastmath={"contract"})
def _mix(first: Any, second: Any, out: Any, across: bool, factors: Any) -> None:
    """out = first * a + b + (second - mean) * c. `first` is None for `out` itself, so that the loop is vectorized."""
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


def _combine(first: Tensor, second: Tensor | None, out: Tensor, *factors: Tensor) -> None:
    into, across = _matrix(out)
    one = None if first.data_ptr() == out.data_ptr() else _matrix(first)[0]
    other = None if second is None else _matrix(second)[0]
    table = flat_array(torch.stack((factors * 2)[:4]).float()).reshape(4, -1)
    _mix(one, other, into, across, table)


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_std: Tensor, out: Tensor
) -> None:
    scale = inverse_std if weight is None else inverse_std * weight
    _combine(x, None, out, scale, -mean * scale if bias is None else torch.addcmul(bias, mean, scale, value=-1))


def forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    momentum: float, eps: float, out: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    count = x.numel() // x.shape[1]
    middle: tuple[Any, ...] = (..., *(n // 2 for n in x.shape[2:]))
    shift = x[middle].mean(0)
    mean, square = _sums(x, x, shift, shift) / count
    variance = (square - (mean - shift) ** 2).clamp_min_(0)
    for running, now in ((running_mean, mean), (running_var, variance * (count / max(count - 1, 1)))):
        if running is not None:
            running.data.copy_(momentum * now + (1 - momentum) * running.double())  # as in eager, with no new version
    statistics = mean.float(), (variance + eps).rsqrt_().float()
    normalize(x, weight, bias, *statistics, out)
    return statistics


def backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor, spread: Tensor, eps: float | None, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`spread` is the saved inverse deviation or, if `eps` is given, the running variance of evaluation mode."""
    count, inverse_std = x.numel() // x.shape[1], spread.double() if eps is None else (spread.double() + eps).rsqrt_()
    total, product = _sums(grad, x, torch.zeros_like(mean), mean)
    of_weight = product * inverse_std
    scale = inverse_std if weight is None else inverse_std * weight
    if out is not None and eps is None:
        _combine(grad, x, out, scale, -scale * total / count, mean.double(), -scale * inverse_std * of_weight / count)
    elif out is not None:
        _combine(grad, None, out, scale, torch.zeros_like(scale))
    return of_weight.float(), total.float()


def backward_from_output(
    grad: Tensor, y: Tensor, weight: Tensor | None, bias: Tensor | None, inverse_std: Tensor, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    scale = torch.ones_like(inverse_std, dtype=torch.float64) if weight is None else weight.double()
    mean = torch.zeros_like(inverse_std) if bias is None else bias
    return backward(grad, y, scale * scale * inverse_std, mean, 1 / scale, None, out)
