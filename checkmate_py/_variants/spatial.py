"""Convolution in slabs along its first spatial dimension, which bounds the workspace where the batch is small.

A transposed convolution is the same three passes with the two sides exchanged.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .vendor import Geometry, bias_gradient, sum_dtype

aten = torch.ops.aten


def _slabs(
    x: Tensor, y: Tensor, weight: Tensor, how: Geometry, count: int
) -> Iterator[tuple[Tensor, Tensor, list[int]]]:
    """Slabs of the result `y`, the part of `x` that each reads, and the padding that this part then lacks."""
    reach, start = how.dilation[0] * (weight.shape[2] - 1) + 1, 0
    for slab in y.chunk(count, dim=2):
        low = start * how.stride[0] - how.padding[0]
        high = low + (slab.shape[2] - 1) * how.stride[0] + reach
        part = x[:, :, max(low, 0) : max(high, 0)]
        before = min(max(-low, 0), high - low)
        yield slab, part, [0, 0] * (x.ndim - 3) + [before, high - low - before - part.shape[2]]
        start += slab.shape[2]


def _arguments(how: Geometry) -> tuple[object, ...]:
    zeros = (0,) * len(how.padding)
    return replace(how, padding=(0, *how.padding[1:]), transposed=False, output_padding=zeros).arguments


def _gather(x: Tensor, weight: Tensor, y: Tensor, how: Geometry, count: int) -> None:
    for slab, part, padding in _slabs(x, y, weight, how, count):
        slab.copy_(aten.convolution.default(F.pad(part, padding), weight, None, *_arguments(how)))


def _scatter(y: Tensor, weight: Tensor, x: Tensor, how: Geometry, count: int) -> None:
    x.zero_()
    for slab, part, padding in _slabs(x, y, weight, how, count):
        stand_in, wanted = F.pad(part, padding), (True, False, False)
        found = aten.convolution_backward.default(slab, stand_in, weight, None, *_arguments(how), wanted)[0]
        part.add_(found.narrow(2, padding[-2], part.shape[2]))
        del stand_in, found


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, how: Geometry, count: int) -> None:
    (_scatter if how.transposed else _gather)(x, weight, out, how, count)
    if bias is not None:
        out.add_(bias.view(-1, *[1] * (out.ndim - 2)))


def input_gradient(grad: Tensor, weight: Tensor, out: Tensor, how: Geometry, count: int) -> None:
    (_gather if how.transposed else _scatter)(grad, weight, out, how, count)


def weight_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, has_bias: bool, how: Geometry, count: int
) -> tuple[Tensor, Tensor | None]:
    total, wanted = grad.new_zeros(weight.shape, dtype=sum_dtype(grad)), (False, True, False)
    read, result = (grad, x) if how.transposed else (x, grad)
    for slab, part, padding in _slabs(read, result, weight, how, count):
        total.add_(
            aten.convolution_backward.default(slab, F.pad(part, padding), weight, None, *_arguments(how), wanted)[1]
        )
    return total.to(weight.dtype), bias_gradient(grad) if has_bias else None
