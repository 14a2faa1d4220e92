"""The small functions that graphs and generated code call between ops."""

from collections.abc import Callable
from typing import Any

import torch

from .._torch import private
from .._torch.device import hardware
from .graph import Layout


def blank(layout: Layout) -> torch.Tensor:
    return torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device=layout.device)


def zeros(layout: Layout) -> torch.Tensor:
    return blank(layout).zero_()


def copy(tensor: torch.Tensor, layout: Layout, into: torch.Tensor | None = None) -> torch.Tensor:
    """A copy of a value's bytes, seen through another layout of the same size."""
    new = blank(layout) if into is None else into
    length = layout.nbytes // layout.dtype.itemsize
    new.as_strided((length,), (1,)).copy_(tensor.as_strided((length,), (1,)))
    return new


def view(base: torch.Tensor, layout: Layout) -> torch.Tensor:
    return base.as_strided(layout.size, layout.stride, base.storage_offset() + layout.offset)


def reinterpret(base: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A view with another dtype, or one that is conjugated or negated."""
    offset = base.storage_offset() * base.element_size() // layout.dtype.itemsize + layout.offset
    tensor = torch.empty(0, dtype=layout.dtype, device=layout.device)
    tensor.set_(base.untyped_storage(), offset, layout.size, layout.stride)
    tensor = tensor.conj() if layout.conj else tensor
    return private.negative_view(tensor) if layout.neg else tensor


def is_like(tensor: torch.Tensor, layout: Layout) -> bool:
    return tensor.shape == layout.size and tensor.dtype == layout.dtype and tensor.device == layout.device


def conform(tensor: torch.Tensor | None, layout: Layout) -> torch.Tensor | None:
    """Give a kernel's output the layout that the trace predicted, and no larger a storage.

    Views and the budget rely on both. Outputs of another shape, dtype or device are a kernel's private notes
    to its backward, and stay as they are.
    """
    if tensor is None or not is_like(tensor, layout):
        return tensor
    if tensor.untyped_storage().nbytes() == layout.nbytes and not (tensor.is_conj() or tensor.is_neg()):
        if tensor.stride() == layout.stride:
            return tensor
        if layout.same_order(Layout(layout.size, tensor.stride(), layout.dtype, layout.device)):
            return view(tensor, layout)
    return blank(layout).copy_(tensor)


def generator_state(device: torch.device) -> torch.Tensor:
    return hardware(device).generator_state()


def replay(state: torch.Tensor, device: torch.device, function: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    """Draw again what was drawn from `state`, and leave the generator where it is."""
    target = hardware(device)
    with target.generator_kept():
        target.set_generator_state(state)
        return function(*args, **kw)


def can_undo(norms: list[list[torch.Tensor | None]]) -> bool:
    """Whether x can be had back from each x * scale + shift to within a few ulps."""
    fine = []
    for scale, shift in norms:
        if scale is not None:
            fine.append(((scale.abs() >= 2**-7) & (scale.abs() <= 2**7)).all())
        if shift is not None:
            fine.append((shift.abs() <= 4 * (1 if scale is None else scale.abs())).all())
    return not fine or bool(torch.stack(fine).all())
