"""Convolution as a matrix product over unfolded patches, a few samples at a time, in one to three dimensions.

The patches of n samples form a matrix [groups, channels * kernel, n * positions]. For a 1x1 convolution of one
sample that matrix is the input itself, and there is no workspace.
"""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .vendor import Geometry, bias_gradient, sum_dtype

_LEAST_COLUMNS = 1024  # samples are taken together until a product is about this wide


def _samples_at_once(out: Tensor) -> int:
    return max(_LEAST_COLUMNS // math.prod(out.shape[2:]), 1)


def _as_matrix(tensor: Tensor, groups: int) -> Tensor:
    """[n, channels, *space] as [groups, channels / groups, n * positions]."""
    return tensor.transpose(0, 1).reshape(groups, tensor.shape[1] // groups, -1)


def _windows(padded: Tensor, kernel: torch.Size, positions: torch.Size, how: Geometry) -> Tensor:
    """A view [channels, *kernel, n, *positions]."""
    of_sample, of_channel, *of_space = padded.stride()
    within = [step * dilation for step, dilation in zip(of_space, how.dilation, strict=True)]
    between = [step * stride for step, stride in zip(of_space, how.stride, strict=True)]
    size = (padded.shape[1], *kernel, len(padded), *positions)
    return padded.as_strided(size, (of_channel, *within, of_sample, *between))


def _patches(x: Tensor, weight: Tensor, positions: torch.Size, how: Geometry) -> Tensor:
    if any(how.padding):
        x = F.pad(x, [side for padding in reversed(how.padding) for side in (padding, padding)])
    return _windows(x, weight.shape[2:], positions, how).reshape(how.groups, weight[0].numel(), -1)


def _product_into(out: Tensor, left: Tensor, right: Tensor) -> None:
    if len(out) == 1 and out.is_contiguous():
        torch.bmm(left, right, out=out.view(len(left), left.shape[1], -1))
    else:
        out.transpose(0, 1).copy_(torch.bmm(left, right).view(out.shape[1], len(out), *out.shape[2:]))


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, how: Geometry) -> None:
    filters, n = weight.reshape(how.groups, len(weight) // how.groups, -1), _samples_at_once(out)
    for part, into in zip(x.split(n), out.split(n), strict=True):
        _product_into(into, filters, _patches(part, weight, out.shape[2:], how))
        if bias is not None:
            into.add_(bias.view(-1, *[1] * (out.ndim - 2)))


def input_gradient(grad: Tensor, weight: Tensor, out: Tensor, how: Geometry) -> None:
    filters, n = weight.reshape(how.groups, len(weight) // how.groups, -1).mT, _samples_at_once(grad)
    pointwise = set(weight.shape[2:]) == set(how.stride) == {1} and not any(how.padding)
    for part, into in zip(grad.split(n), out.split(n), strict=True):
        if pointwise:
            _product_into(into, filters, _as_matrix(part, how.groups))
        else:
            _fold(torch.bmm(filters, _as_matrix(part, how.groups)), into, weight.shape[2:], grad.shape[2:], how)


def _fold(patches: Tensor, out: Tensor, kernel: torch.Size, positions: torch.Size, how: Geometry) -> None:
    """Add each patch back where it came from. Patches overlap, so one place in the kernel goes at a time."""
    space = list(zip(out.shape[2:], how.padding, strict=True))
    padded = out.new_zeros((*out.shape[:2], *(n + 2 * padding for n, padding in space)), dtype=sum_dtype(out))
    windows = _windows(padded, kernel, positions, how)
    patches = patches.view(windows.shape)
    for place in itertools.product(*map(range, kernel)):
        at: tuple[Any, ...] = (slice(None), *place)
        windows[at].add_(patches[at])
    inside: tuple[Any, ...] = (..., *(slice(padding, padding + n) for n, padding in space))
    out.copy_(padded[inside])


def weight_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, has_bias: bool, how: Geometry
) -> tuple[Tensor, Tensor | None]:
    total, n = grad.new_zeros(weight.shape, dtype=sum_dtype(grad)), _samples_at_once(grad)
    matrix = total.view(how.groups, len(weight) // how.groups, -1)
    for grad_part, x_part in zip(grad.split(n), x.split(n), strict=True):
        factors = _as_matrix(grad_part, how.groups), _patches(x_part, weight, grad.shape[2:], how).mT
        if total.dtype == grad.dtype:
            matrix.baddbmm_(*factors)
        else:
            matrix.add_(torch.bmm(*factors))
        del factors
    return total.to(weight.dtype), bias_gradient(grad) if has_bias else None
