"""How a tensor lies in memory, apart from its sizes. That decides whether the next op must copy it."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

Form = tuple[tuple[int, str], ...]
"""The dimensions longer than one, innermost first. Each is "tight", follows a "gap", or is "expanded"."""


@lru_cache(2**14)
def form_of(shape: Sequence[int], strides: Sequence[int]) -> Form:
    form, span = [], 1
    for dim in sorted((dim for dim, size in enumerate(shape) if size != 1), key=lambda dim: (strides[dim], -dim)):
        form.append((dim, "expanded" if not strides[dim] else "tight" if strides[dim] <= span else "gap"))
        span = strides[dim] * shape[dim] or span
    return tuple(form)


def contiguous(shape: Sequence[int]) -> Form:
    return tuple((dim, "tight") for dim in reversed(range(len(shape))) if shape[dim] != 1)


def is_dense(form: Form) -> bool:
    return all(kind == "tight" for _, kind in form)


@lru_cache(2**14)
def strides_of(shape: Sequence[int], form: Form) -> tuple[int, ...]:
    strides, span, inner = [1] * len(shape), 1, 1
    for dim, kind in form:
        strides[dim] = 0 if kind == "expanded" else span + inner * (kind == "gap")
        if strides[dim]:
            span, inner = strides[dim] * max(shape[dim], 1), strides[dim]
    for dim in range(len(shape)):  # kernels read the memory format off these too. They are as `unsqueeze` leaves them
        if shape[dim] == 1:
            strides[dim] = max([1, *(shape[later] * strides[later] for later in range(dim + 1, len(shape)))])
    return tuple(strides)


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of memory lie from the tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def made_up(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], device: torch.device) -> Tensor:
    """A stand-in to measure with. Zero is always a valid index, and a half is in most functions' domains."""
    memory = torch.full((span_of(shape, strides),), 0.5 if dtype.is_floating_point else 0, dtype=dtype, device=device)
    return memory.as_strided(shape, strides)
