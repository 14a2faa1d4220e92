"""PyTorch's own convolution kernels (oneDNN, cuDNN), on slices of the batch to bound their workspace."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._graph import Layout
from .._graph.runtime import blank

aten = torch.ops.aten


@dataclass(frozen=True)
class Geometry:
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    @property
    def arguments(self) -> tuple[object, ...]:
        return self.stride, self.padding, self.dilation, self.transposed, self.output_padding, self.groups

    def opposite(self, weight_size: Sequence[int]) -> tuple[int, ...]:
        """The padding that undoes this one's change of size, at a stride of one."""
        return tuple(d * (k - 1) - p for k, d, p in zip(weight_size[2:], self.dilation, self.padding, strict=True))


def forward_in_slices(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, how: Geometry, count: int) -> None:
    for part, into in zip(x.chunk(count), out.chunk(count), strict=True):
        into.copy_(aten.convolution.default(part, weight, bias, *how.arguments))


def input_gradient(grad: Tensor, x: Layout, weight: Tensor, how: Geometry) -> Tensor:
    """The kernel wants an input, and reads only its shape and strides. Any large enough storage will do."""
    fits = grad.untyped_storage().nbytes() >= x.nbytes and grad.dtype == x.dtype
    stand_in = grad.as_strided(x.size, x.stride, 0) if fits else blank(x)
    return aten.convolution_backward.default(grad, stand_in, weight, None, *how.arguments, (True, False, False))[0]


def input_gradient_as_forward(grad: Tensor, weight: Tensor, how: Geometry) -> Tensor:
    """At a stride of one, it is a convolution with the kernel mirrored and its two sides exchanged."""
    sides = weight.unflatten(0, (how.groups, -1)).transpose(1, 2).flatten(0, 1)
    mirrored = sides.flip(list(range(2, weight.ndim))).contiguous()
    return aten.convolution.default(grad, mirrored, None, *replace(how, padding=how.opposite(weight.shape)).arguments)


def input_gradient_in_slices(grad: Tensor, weight: Tensor, out: Tensor, how: Geometry, count: int) -> None:
    for part, into in zip(grad.chunk(count), out.chunk(count), strict=True):
        into.copy_(aten.convolution_backward.default(part, into, weight, None, *how.arguments, (True, False, False))[0])


def weight_gradient_in_slices(
    grad: Tensor, x: Tensor, weight: Tensor, has_bias: bool, how: Geometry, count: int
) -> tuple[Tensor, Tensor | None]:
    total, wanted = None, (False, True, False)
    for grad_part, x_part in zip(grad.chunk(count), x.chunk(count), strict=True):
        part = aten.convolution_backward.default(grad_part, x_part, weight, None, *how.arguments, wanted)[1]
        total = part.to(sum_dtype(part)) if total is None else total.add_(part)
        del part
    assert total is not None
    return total.to(weight.dtype), bias_gradient(grad) if has_bias else None


def bias_gradient(grad: Tensor) -> Tensor:
    return grad.sum([0, *range(2, grad.ndim)])


def sum_dtype(tensor: Tensor) -> torch.dtype:
    """Partial sums of half-precision numbers are added in single precision, as the kernels add them."""
    return torch.promote_types(tensor.dtype, torch.float32)
