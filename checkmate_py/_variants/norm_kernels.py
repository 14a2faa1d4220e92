"""Batch norm for float32 on the CPU, compiled. It can work in place.

The arithmetic on each channel's figures, around `norm_passes`, is compiled too. As a score of tiny torch ops it would
cost half a millisecond a call.
"""

import numpy as np
import torch
from torch import Tensor

from .._graph import Layout
from .._kernels import norm_loops
from .arrays import flat_array, vector
from .norm_passes import channel_sums, combine, matrix, table


def applies_to(*layouts: Layout) -> bool:
    first = layouts[0]
    dense = first.numel > 0 and (first.is_contiguous or first.is_channels_last)
    return dense and all(x.device.type == "cpu" and x.dtype == torch.float32 and x.same_order(first) for x in layouts)


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_std: Tensor, out: Tensor
) -> None:
    factors = table(x, 4, torch.float32)
    norm_loops.normalizing_factors(*map(vector, (weight, bias, mean, inverse_std)), factors)
    combine(x, None, out, factors)


def forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    momentum: float, eps: float, out: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    mean, inverse_std = statistics(x, running_mean, running_var, momentum, eps)
    normalize(x, weight, bias, mean, inverse_std, out)
    return mean, inverse_std


def statistics(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float, eps: float
) -> tuple[Tensor, Tensor]:
    channels, space, middle = x.shape[1], 1, 0
    for size in x.shape[2:]:
        space, middle = space * size, middle * size + size // 2
    mean, inverse_std = x.new_empty(channels), x.new_empty(channels)
    guess = flat_array(mean)
    norm_loops.guess_mean(*matrix(x), space, middle, guess)
    sums = channel_sums(x, x, guess, guess)
    running = vector(running_mean), vector(running_var)  # changed with no new version, as in eager
    norm_loops.statistics(
        sums, x.numel() // channels, float(momentum), float(eps), *running, guess, flat_array(inverse_std)
    )
    return mean, inverse_std


def _backward(
    grad: Tensor, x: Tensor, mean: np.ndarray, spread: np.ndarray, training: bool, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    channels, factors = x.shape[1], table(x, 4, torch.float32)
    no_shift = factors[0]  # still zero
    sums = channel_sums(grad, x, no_shift, mean)
    results = x.new_empty(channels), x.new_empty(channels)
    norm_loops.gradient_factors(sums, x.numel() // channels, training, mean, spread, factors, *map(flat_array, results))
    if out is not None:
        combine(grad, x if training else None, out, factors)
    return results


def backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor, saved: Tensor, eps: float | None, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`saved` is the inverse deviation or, if `eps` is given, the running variance of evaluation mode."""
    spread = table(x, 2, torch.float64)
    norm_loops.spread_of_input(vector(weight), vector(saved), eps is None, float(eps or 0), spread)
    return _backward(grad, x, vector(mean), spread, eps is None, out)


def backward_from_output(
    grad: Tensor, y: Tensor, weight: Tensor | None, bias: Tensor | None, inverse_std: Tensor, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    spread = table(y, 2, torch.float64)
    norm_loops.spread_of_output(vector(weight), vector(inverse_std), spread)
    return _backward(grad, y, vector(torch.zeros_like(inverse_std) if bias is None else bias), spread, True, out)
