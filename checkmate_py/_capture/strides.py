"""Asks the real kernels which strides they give their results.

A fake kernel may give other ones, and strides decide what eager does next: the order of a dropout mask, whether
`reshape` copies, and how a sum is rounded. A small call is run as it is, on made-up data, and a large one scaled down.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .._graph import Layout, map_leaves, runtime
from .._torch import private
from .._torch.device import hardware
from .._torch.ops import is_pointwise, product_kind

_SMALL_BYTES = 2**22
_SMALL_SIZE = 8  # up to here a number may be a setting, such as a dimension, and is not scaled


class Strides:
    """Those of one trace, in which many calls are alike."""

    def __init__(self) -> None:
        self._known: dict[str, list[Layout | None]] = {}
        self.has_reordered = False  # not just for dimensions of one element

    def corrected(self, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """The `result` of a call on fake tensors, with the real kernel's strides. Call this in fake mode."""
        call, fakes = map_leaves((args, kwargs), _described), _layouts(map_leaves(result, _described))
        key = repr((op, call))
        if key not in self._known:
            self._known[key] = _differences(op, call, fakes) if _can_ask(op, _layouts(call), fakes) else []
        if not any(self._known[key]):
            return result
        reals = iter(self._known[key])

        def correct(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor) or (real := next(reals)) is None:
                return leaf
            new = torch.empty_strided(leaf.shape, _strides_as(real, leaf.shape), dtype=leaf.dtype, device=leaf.device)
            self.has_reordered |= not _described(new).same_order(_described(leaf))
            return new

        return map_leaves(result, correct)


def _described(leaf: Any) -> Any:
    """A tensor's layout, or a number, at the sizes of the call that is being traced."""
    if isinstance(leaf, torch.Tensor):
        size, stride = map_leaves((tuple(leaf.shape), leaf.stride()), _described)
        return Layout(size, stride, leaf.dtype, leaf.device)
    return leaf.node.hint if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool) else leaf


def _layouts(tree: Any) -> list[Layout]:
    return [leaf for leaf in private.tree_leaves(tree) if isinstance(leaf, Layout)]


def _can_ask(op: Any, operands: list[Layout], fakes: list[Layout]) -> bool:
    """Whether the fake kernel may be wrong, and made-up data is safe for the real one."""
    name, kinds = private.op_name(op), {layout.device.type for layout in (*operands, *fakes)}
    if op.namespace != "aten" or product_kind(op) == "matmul" or not kinds <= {"cpu", "cuda"}:
        return False
    if not operands or not any(len(fake.size) > 1 and fake.numel for fake in fakes):
        return False
    if all(each == Layout.contiguous(each.size, each.dtype, each.device) for each in (*operands, *fakes)) and (
        is_pointwise(op) or "cuda" in kinds
    ):
        return False
    if "cuda" in kinds and (product_kind(op) or "attention" in name):  # the fake kernels ask the libraries
        return False
    # Zero is a valid index, but no valid pivot. A kernel's notes to its backward may be larger than their fakes.
    has_notes = "embedding_bag_" in name or any(each.dtype in (torch.uint8, torch.int32) for each in operands)
    return is_pointwise(op) or not has_notes


def _differences(op: Any, call: Any, fakes: list[Layout]) -> list[Layout | None]:
    """For each result, a layout with the real kernel's order of strides, if that is not the fake's."""
    for small_call, small_fakes in _small_calls(op, call, fakes):
        if reals := _really(op, small_call):
            pairs = zip(small_fakes, reals, strict=True) if len(reals) == len(fakes) else ()
            return [r if r.size == f.size and r.stride != f.stride and r.is_dense else None for f, r in pairs]
    return []


def _small_calls(op: Any, call: Any, fakes: list[Layout]) -> Iterator[tuple[Any, list[Layout]]]:
    """Calls that can stand for this one, each with the fake kernel's results."""
    layouts = [*_layouts(call), *fakes]
    if _is_small(layouts):
        yield call, fakes
        return
    name = private.op_name(op)
    if "backward" in name and not (is_pointwise(op) or "norm" in name or "softmax" in name):
        return  # it may not check that its sizes go together
    sizes = {n for layout in layouts for n in layout.size if n > _SMALL_SIZE}
    for scaled in (sizes, sizes - set(layouts[0].size[1:2])):  # channels may have to be a multiple of groups
        smaller = {n: min(n, _SMALL_SIZE + rank) for rank, n in enumerate(sorted(scaled), 1)}
        smaller.setdefault(math.prod(space := layouts[0].size[2:]), math.prod(smaller.get(n, n) for n in space))
        small_call = map_leaves(call, partial(_scaled, smaller))
        small_fakes = _results(op, small_call, runtime.blank)
        orders = (f.stride == _strides_as(small, f.size) for f, small in zip(fakes, small_fakes, strict=True))
        ranks = [[len(layout.size) for layout in each] for each in (fakes, small_fakes)]
        if ranks[0] == ranks[1] and all(orders) and _is_small([*_layouts(small_call), *small_fakes]):
            yield small_call, small_fakes


def _is_small(layouts: list[Layout]) -> bool:
    return sum(layout.nbytes for layout in layouts) <= _SMALL_BYTES


def _scaled(smaller: dict[int, int], leaf: Any) -> Any:
    if isinstance(leaf, Layout):
        size = tuple(smaller.get(n, n) for n in leaf.size)
        return replace(leaf, size=size, stride=_strides_as(leaf, size))
    return smaller.get(leaf, leaf) if type(leaf) is int else leaf


def _strides_as(layout: Layout, size: Sequence[Any]) -> tuple[Any, ...]:
    """For other sizes, strides in the same order, with gaps and broadcasts in the same places."""
    strides, spans, span = list[Any]([0] * len(size)), {1: 1}, 1  # `spans` maps the layout's own to the new ones
    dims = sorted((d for d in range(len(size)) if layout.stride[d]), key=lambda d: (layout.stride[d], layout.size[d]))
    for dim in dims:
        strides[dim] = spans.setdefault(layout.stride[dim], span + 1)
        if layout.size[dim] > 1:
            span = spans[layout.stride[dim] * layout.size[dim]] = strides[dim] * size[dim]
    return tuple(strides)


def _really(op: Any, call: Any) -> list[Layout]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(private.modes_set_aside())
        for device in {torch.device("cpu"), *(layout.device for layout in _layouts(call))}:
            stack.enter_context(hardware(device).generator_kept())
        return _results(op, call, _made_up)


def _made_up(layout: Layout) -> torch.Tensor:
    """A half is in most functions' domains."""
    is_float, length = layout.dtype.is_floating_point or layout.dtype.is_complex, layout.nbytes // layout.dtype.itemsize
    memory = torch.full((length,), 0.5 * is_float, dtype=layout.dtype, device=layout.device)
    return memory.as_strided(layout.size, layout.stride)


def _results(op: Any, call: Any, make: Callable[[Layout], torch.Tensor]) -> list[Layout]:
    """None at all if the kernel rejects the call."""
    try:
        args, kwargs = map_leaves(call, lambda leaf: make(leaf) if isinstance(leaf, Layout) else leaf)
        return _layouts(map_leaves(op(*args, **kwargs), _described))
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return []
