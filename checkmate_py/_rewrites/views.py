"""Says with view ops what a `Ref` says with strides.

Inside a region a value need not lie in memory as it was traced, or at all, so its strides mean nothing there.
"""

from typing import Any

from torch import Tensor

from .._graph import Layout
from .._graph.sizes import at_first_shape

Step = tuple[Any, tuple[Any, ...]]
"""A function below, and its arguments after the tensor. Each leaves any extra leading dimensions as they are."""


def steps_to(base: Layout, wanted: Layout) -> list[Step] | None:
    """From a tensor of the dense layout `base` to the view `wanted` of its storage. None if that overlaps itself."""
    if wanted.dtype != base.dtype or wanted.conj or wanted.neg or not wanted.numel:
        return None
    if wanted.offset == 0 and wanted.same_order(base):
        return []
    moving = [dim for dim, (n, step) in enumerate(zip(wanted.size, wanted.stride, strict=True)) if n != 1 and step]
    outer_first = sorted(moving, key=lambda dim: -at_first_shape(wanted.stride[dim]))
    shape, cuts, span, offset = [], [], base.numel, wanted.offset
    for at, (n, step) in enumerate([*((wanted.size[dim], wanted.stride[dim]) for dim in outer_first), (1, 1)]):
        start, offset = divmod(offset, step)
        if span % step or start + n > span // step:
            return None
        shape.append(span // step)
        if n != shape[-1]:
            cuts.append((narrow, (at - len(moving) - 1, start, n)))
        span = step
    steps = [*_permuting(storage_order(base)), (reshape, (len(base.size), tuple(shape))), *cuts]
    steps += _permuting((*map(outer_first.index, moving), len(moving)))
    unexpanded = tuple(n if dim in moving else 1 for dim, n in enumerate(wanted.size))
    if steps[-1][0] is reshape:
        steps[-1] = reshape, (len(base.size), unexpanded)
    else:
        steps.append((reshape, (len(shape), unexpanded)))
    return steps if unexpanded == wanted.size else [*steps, (expand, (wanted.size,))]


def storage_order(layout: Layout) -> tuple[int, ...]:
    """The dimensions of a dense layout, outermost first."""
    dims = range(len(layout.size))
    return tuple(dims if layout.is_contiguous else sorted(dims, key=lambda dim: -at_first_shape(layout.stride[dim])))


def _permuting(order: tuple[int, ...]) -> list[Step]:
    return [] if list(order) == sorted(order) else [(permute, (order,))]


def permute(x: Tensor, order: tuple[int, ...]) -> Tensor:
    extra = x.ndim - len(order)
    return x.permute(*range(extra), *(extra + dim for dim in order))


def reshape(x: Tensor, dims: int, shape: tuple[int, ...]) -> Tensor:
    return x.reshape((*x.shape[: x.ndim - dims], *shape))


def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return x.narrow(dim, start, length)


def expand(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x.expand((*x.shape[: max(x.ndim - len(shape), 0)], *shape))


FUNCTIONS = frozenset({permute, reshape, narrow, expand})
