"""Batch norm's loops: over a float32 matrix whose rows run along one channel or `across` all, and over the channels."""

import itertools
from typing import Any

import numpy as np

from .._core.jit import jit

_RUN = 256
_per_channel = jit(error_model="numpy")


@jit(fastmath={"contract"})
def add_across(a: Any, b: Any, a_shift: Any, b_shift: Any, sums: Any, products: Any) -> None:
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
def add_along(a: Any, b: Any, a_shift: Any, b_shift: Any, sums: Any, products: Any) -> None:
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


@jit(fastmath={"contract"})
def mix(first: Any, second: Any, out: Any, across: bool, factors: Any) -> None:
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


@_per_channel
def normalizing_factors(weight: Any, bias: Any, mean: Any, inverse_std: Any, factors: Any) -> None:
    for k in range(len(mean)):
        factors[0, k] = inverse_std[k] * weight[k] if len(weight) else inverse_std[k]
        factors[1, k] = (bias[k] if len(bias) else 0) - np.float64(mean[k]) * factors[0, k]


@_per_channel
def guess_mean(x: Any, across: bool, space: int, place: int, mean: Any) -> None:
    """The mean over the batch at one place. A running mean stays accurate in single precision."""
    mean[:] = 0
    for n in range(x.size // (space * len(mean))):
        for k in range(len(mean)):
            mean[k] += ((x[n * space + place, k] if across else x[n * len(mean) + k, place]) - mean[k]) / (n + 1)


@_per_channel
def statistics(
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


@_per_channel
def gradient_factors(
    sums: Any, count: int, training: bool, mean: Any, spread: Any, factors: Any, of_weight: Any, of_bias: Any
) -> None:
    """`spread` has what normalizes the deviations from `mean`, and what the layer scales a gradient by."""
    for k in range(len(of_bias)):
        total, product, inverse_std, scale = sums[0, k], sums[1, k], spread[0, k], spread[1, k]
        of_weight[k], of_bias[k], factors[0, k] = product * inverse_std, total, scale
        if training:
            factors[1, k], factors[2, k] = -scale * total / count, mean[k]
            factors[3, k] = -scale * inverse_std * inverse_std * product / count


@_per_channel
def spread_of_input(weight: Any, saved: Any, training: bool, eps: float, spread: Any) -> None:
    for k in range(len(saved)):
        spread[0, k] = saved[k] if training else 1 / np.sqrt(saved[k] + eps)
        spread[1, k] = spread[0, k] * (weight[k] if len(weight) else 1)


@_per_channel
def spread_of_output(weight: Any, inverse_std: Any, spread: Any) -> None:
    for k in range(len(inverse_std)):
        scale = np.float64(weight[k] if len(weight) else 1)
        spread[0, k], spread[1, k] = 1 / scale, scale * inverse_std[k]


def warm_up_norms() -> None:
    """`mix` comes first: whoever waits for a kernel goes on as soon as one of its forms is there."""
    matrix, vector, sums = np.ones((4, 4), np.float32), np.ones(4, np.float32), np.ones((2, 4))
    for first, second in itertools.product((matrix, None), repeat=2):
        mix(first, second, matrix.copy(), True, matrix)
    guess_mean(matrix, True, 1, 0, vector.copy())
    for add in (add_along, add_across):
        add(matrix, matrix, vector, vector, *sums.copy())
    statistics(sums, 4, 0.1, 0.1, *matrix.copy())
    normalizing_factors(vector, vector, vector, vector, matrix.copy())
    spread_of_input(vector, vector, True, 0.1, sums)
    gradient_factors(sums, 4, True, vector, sums, matrix, vector, vector)
    spread_of_output(vector, vector, sums)
