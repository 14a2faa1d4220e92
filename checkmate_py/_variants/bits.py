"""One bit for each element of a dense tensor, in plain ops that run on any device.

The storage is cut into eight planes, and plane k goes to bit k. Each op then runs over contiguous memory, and the
workspace is one plane. `bit_kernels` has the same four functions, compiled for the CPU.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

aten = torch.ops.aten


def packed_length(numel: int) -> int:
    return -(-numel // 8)


def _planes(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.as_strided((tensor.numel(),), (1,)).split(packed_length(tensor.numel()))


def pack(tensor: Tensor, bits: Tensor, low: float | None = None, high: float | None = None) -> None:
    """Set the bits of the elements between the bounds or, with none, of those that are not zero. NaN is not zero."""
    flags = torch.empty_like(bits, dtype=torch.bool)
    bits.zero_()
    for k, plane in enumerate(_planes(tensor)):
        if high is not None:  # devices differ on NaN, so the device's own kernel decides
            plane = aten.hardtanh_backward.default(torch.ones_like(plane), plane, low, high)
        elif low is not None:
            plane = plane > low
        bits[: len(plane)].add_(flags[: len(plane)].copy_(plane).view(torch.uint8), alpha=1 << k)


def _selected(bits: Tensor, planes: tuple[Tensor, ...]) -> Iterator[Tensor]:
    """For each plane k, bytes that are one where its bit is set, and zero elsewhere."""
    selected = torch.empty_like(bits)
    for k, plane in enumerate(planes):
        yield torch.bitwise_and(bits, 1 << k, out=selected).clamp_max_(1)[: len(plane)]


def unpack(bits: Tensor, out: Tensor, factor: float = 1) -> None:
    """`factor` where the bit is set, and zero elsewhere."""
    planes = _planes(out)
    for plane, selected in zip(planes, _selected(bits, planes), strict=True):
        plane.copy_(selected)
        if factor != 1:
            plane.mul_(factor)


def _with_flags(x: Tensor, bits: Tensor, out: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    planes, flags = _planes(out), x.new_empty(len(bits))
    for source, plane, selected in zip(_planes(x), planes, _selected(bits, planes), strict=True):
        yield source, flags[: len(plane)].copy_(selected), plane


def mask(grad: Tensor, bits: Tensor, out: Tensor, slope: float | None = None) -> None:
    """`grad` where the bit is set. Elsewhere `slope` times it or, with no slope, zero. `out` may be `grad`."""
    for source, flags, plane in _with_flags(grad, bits, out):
        if slope is None:
            aten.threshold_backward.grad_input(source, flags, 0, grad_input=plane)
        else:
            aten.leaky_relu_backward.grad_input(source, flags, slope, False, grad_input=plane)


def multiply(x: Tensor, bits: Tensor, out: Tensor, factor: float) -> None:
    """`x` times what `unpack` gives, so NaN stays NaN where the bit is clear. `out` may be `x`."""
    for source, flags, plane in _with_flags(x, bits, out):
        torch.mul(source, flags.mul_(factor), out=plane)
