"""Batch norm for float32 on the CPU, compiled. It can work in place.

This is the arithmetic on each channel's figures, around `norm_passes`. As a score of tiny torch ops it would cost
half a millisecond a call.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.jit import jit
from .._graph import Layout
from .arrays import flat_array, vector
from .norm_passes import channel_sums, combine, matrix, table

_per_channel = jit(error_model="numpy")


def applies_to(*layouts: Layout) -> bool:
    first = layouts[0]
    dense = first.numel > 0 and (first.is_contiguous or first.is_channels_last)
    return dense and all(x.device.type == "cpu" and x.dtype == torch.float32 and x.same_order(first) for x in layouts)


@_per_channel
def _normalizing_factors(weight: Any, bias: Any, mean: Any, inverse_std: Any, factors: Any) -> None:
    for k in range(len(mean)):
        factors[0, k] = inverse_std[k] * weight[k] if len(weight) else inverse_std[k]
        factors[1, k] = (bias[k] if len(bias) else 0) - np.float64(mean[k]) * factors[0, k]


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_std: Tensor, out: Tensor
) -> None:
    factors = table(x, 4, torch.float32)
    _normalizing_factors(*map(vector, (weight, bias, mean, inverse_std)), factors)
    combine(x, None, out, factors)


@_per_channel
def _guess_mean(x: Any, across: bool, space: int, place: int, mean: Any) -> None:
    """The mean over the batch at one place. A running mean stays accurate in single precision."""
    mean[:] = 0
    for n in range(x.size // (space * len(mean))):
        for k in range(len(mean)):
            mean[k] += ((x[n * space + place, k] if across else x[n * len(mean) + k, place]) - mean[k]) / (n + 1)


@_per_channel
def _statistics(
    sums: Any, count: int, momentum: float, eps: float, running_mean: Any, running_var: Any, mean: Any, inverse_std: Any
) -> None:
    """`mean` comes in as the guess that the sums were shifted by."""
    for k in range(len(mean)):
        exact_mean = sums[0, k] / count
        variance = np.maximum(sums[1, k] / count - (exact_mean - mean[k]) ** 2, 0.0)
        mean[k], inverse_std[k] = exact_mean, 1 / np.sqrt(variance + eps)
        if len(running_mean):
            running_mean[k] = momentum * exact_mean + (1 - momentum) * running_mean[k]
        if len(running_var):
            running_var[k] = momentum * variance * count / max(count - 1, 1) + (1 - momentum) * running_var[k]


def forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    momentum: float, eps: float, out: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    channels, space, middle = x.shape[1], 1, 0
    for size in x.shape[2:]:
        space, middle = space * size, middle * size + size // 2
    mean, inverse_std = x.new_empty(channels), x.new_empty(channels)
    guess = flat_array(mean)
    _guess_mean(*matrix(x), space, middle, guess)
    sums = channel_sums(x, x, guess, guess)
    running = vector(running_mean), vector(running_var)  # changed with no new version, as in eager
    _statistics(sums, x.numel() // channels, float(momentum), float(eps), *running, guess, flat_array(inverse_std))
    normalize(x, weight, bias, mean, inverse_std, out)
    return mean, inverse_std


@_per_channel
def _gradient_factors(
    sums: Any, count: int, training: bool, mean: Any, spread: Any, factors: Any, of_weight: Any, of_bias: Any
) -> None:
    """`spread` has what normalizes the deviations from `mean`, and what the layer scales a gradient by."""
    for k in range(len(of_bias)):
        total, product, inverse_std, scale = sums[0, k], sums[1, k], spread[0, k], spread[1, k]
        of_weight[k], of_bias[k], factors[0, k] = product * inverse_std, total, scale
        if training:
            factors[1, k], factors[2, k] = -scale * total / count, mean[k]
            factors[3, k] = -scale * inverse_std * inverse_std * product / count


def _backward(
    grad: Tensor, x: Tensor, mean: np.ndarray, spread: np.ndarray, training: bool, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    channels, factors = x.shape[1], table(x, 4, torch.float32)
    no_shift = factors[0]  # still zero
    sums = channel_sums(grad, x, no_shift, mean)
    results = x.new_empty(channels), x.new_empty(channels)
    _gradient_factors(sums, x.numel() // channels, training, mean, spread, factors, *map(flat_array, results))
    if out is not None:
        combine(grad, x if training else None, out, factors)
    return results


@_per_channel
def _spread_of_input(weight: Any, saved: Any, training: bool, eps: float, spread: Any) -> None:
    for k in range(len(saved)):
        spread[0, k] = saved[k] if training else 1 / np.sqrt(saved[k] + eps)
        spread[1, k] = spread[0, k] * (weight[k] if len(weight) else 1)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor, saved: Tensor, eps: float | None, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`saved` is the inverse deviation or, if `eps` is given, the running variance of evaluation mode."""
    spread = table(x, 2, torch.float64)
    _spread_of_input(vector(weight), vector(saved), eps is None, float(eps or 0), spread)
    return _backward(grad, x, vector(mean), spread, eps is None, out)


@_per_channel
def _spread_of_output(weight: Any, inverse_std: Any, spread: Any) -> None:
    for k in range(len(inverse_std)):
        scale = np.float64(weight[k] if len(weight) else 1)
        spread[0, k], spread[1, k] = 1 / scale, scale * inverse_std[k]


def backward_from_output(
    grad: Tensor, y: Tensor, weight: Tensor | None, bias: Tensor | None, inverse_std: Tensor, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    spread = table(y, 2, torch.float64)
    _spread_of_output(vector(weight), vector(inverse_std), spread)
    return _backward(grad, y, vector(torch.zeros_like(inverse_std) if bias is None else bias), spread, True, out)
