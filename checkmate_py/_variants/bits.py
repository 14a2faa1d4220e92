"""One bit for each element of a dense tensor, in plain ops that run on any device.

The storage is cut into eight planes, and plane k goes to bit k. Each op then runs over contiguous memory, and the
workspace is one plane.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def packed_length(numel: int) -> int:
    return -(-numel // 8)


def _planes(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.as_strided((tensor.numel(),), (1,)).split(packed_length(tensor.numel()))


def pack(tensor: Tensor, bits: Tensor) -> None:
    """Set the bits of the elements that are not zero. NaN is not zero."""
    flags = torch.empty_like(bits, dtype=torch.bool)
    bits.zero_()
    for k, plane in enumerate(_planes(tensor)):
        bits[: len(plane)].add_(flags[: len(plane)].copy_(plane).view(torch.uint8), alpha=1 << k)


def _selected(bits: Tensor, planes: tuple[Tensor, ...]) -> Iterator[Tensor]:
    """For each plane k, bytes that are 2**k where its bit is set, and zero elsewhere."""
    selected = torch.empty_like(bits)
    for k, plane in enumerate(planes):
        yield torch.bitwise_and(bits, 1 << k, out=selected)[: len(plane)]


def unpack(bits: Tensor, out: Tensor, divisor: float | None) -> None:
    """Zeros and ones, divided by `divisor` if there is one."""
    planes = _planes(out)
    for plane, selected in zip(planes, _selected(bits, planes), strict=True):
        plane.copy_(selected.clamp_max_(1))
        if divisor is not None:
            plane.div_(divisor)


def mask(grad: Tensor, bits: Tensor, out: Tensor) -> None:
    """`grad` where the bit is set, and zero elsewhere, whatever `grad` holds there. `out` may be `grad`."""
    planes = _planes(out)
    signs = grad.new_empty(len(bits))
    for source, plane, selected in zip(_planes(grad), planes, _selected(bits, planes), strict=True):
        torch.ops.aten.threshold_backward.grad_input(source, signs[: len(plane)].copy_(selected), 0, grad_input=plane)
