"""Convolution: its backward split in two, and a choice of algorithm for each of the three passes.

A linear layer needs no split here, because its backward is already two matrix products.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from .._graph import Call, Layout, Node, Value
from . import im2col, vendor
from .registry import Context, splits, variants
from .vendor import Geometry

aten = torch.ops.aten

_SLICE_COUNTS = (4, 16)
_LEAST_CHANNELS_PER_GROUP = 4  # below this, im2col's products are too thin to be worth timing


@splits(aten.convolution_backward.default)
def split_backward(node: Node) -> list[Node]:
    """The input's gradient does not need the input, and the weight's gradient is not needed soon."""
    call = node.calls[0]
    parts = []
    for suffix, share in (("input", (True, False, False)), ("weight", (False, True, True))):
        wanted = [mine and asked for mine, asked in zip(share, call.args[10], strict=True)]
        returns = tuple(value if asked else None for value, asked in zip(call.returns, wanted, strict=True))
        if any(wanted):
            part = replace(call, args=(*call.args[:10], wanted), returns=returns)
            parts.append(replace(node, name=f"{node.name}.{suffix}", calls=[part]))
    return parts


def _geometry(weight: Layout, stride: list[int], padding: list[int], dilation: list[int], *rest: object) -> Geometry:
    transposed, output_padding, groups = rest[:3]
    assert isinstance(output_padding, list | tuple) and isinstance(groups, int)
    dims = len(weight.size) - 2
    full = [tuple(n) * (dims // len(n)) if n else (0,) * dims for n in (stride, padding, dilation, output_padding)]
    return Geometry(full[0], full[1], full[2], bool(transposed), full[3], groups)


def _slice_counts(x: Layout) -> list[int]:
    """Each count that cuts the batch finer than the one before."""
    return [count for coarser, count in zip((1, *_SLICE_COUNTS), _SLICE_COUNTS, strict=False) if x.size[0] > coarser]


def _suits_im2col(x: Layout, weight: Layout, geometry: Geometry) -> bool:
    wide = geometry.groups == 1 or weight.size[1] >= _LEAST_CHANNELS_PER_GROUP
    return wide and not geometry.transposed and x.numel > 0 and math.prod(weight.size) > 0


def _filling(*values: Value | None) -> tuple[tuple[None, Value], ...]:
    return tuple((None, value) for value in values if value is not None)


@variants("convolution", aten.convolution.default)
def convolution_forward(node: Node, context: Context) -> Iterator[Call]:
    x, weight, bias, *rest = node.calls[0].args
    (output,) = node.calls[0].returns
    assert output is not None
    geometry = _geometry(weight.layout, *rest)
    args = (x, weight, bias, output.whole, geometry)
    for count in _slice_counts(x.layout):
        yield Call(f"slices-{count}", vendor.forward_in_slices, (*args, count), updates=_filling(output), exact=False)
    if _suits_im2col(x.layout, weight.layout, geometry):
        yield Call("im2col", im2col.forward, args, updates=_filling(output), exact=False)


@variants("convolution", aten.convolution_backward.default)
def convolution_input_gradient(node: Node, context: Context) -> Iterator[Call]:
    grad, x, weight, _, *rest = node.calls[0].args
    output = node.calls[0].returns[0]
    if output is None:
        return
    geometry = _geometry(weight.layout, *rest)
    yield Call("shape-only", vendor.input_gradient, (grad, x.layout, weight, geometry), returns=(output,))
    args = (grad, weight, output.whole, geometry)
    for count in _slice_counts(x.layout):
        sliced = vendor.input_gradient_in_slices
        yield Call(f"slices-{count}", sliced, (*args, count), updates=_filling(output), exact=False)
    if _suits_im2col(x.layout, weight.layout, geometry):
        yield Call("im2col", im2col.input_gradient, args, updates=_filling(output), exact=False)


@variants("convolution", aten.convolution_backward.default)
def convolution_weight_gradient(node: Node, context: Context) -> Iterator[Call]:
    grad, x, weight, _, *rest = node.calls[0].args
    _, of_weight, of_bias = node.calls[0].returns
    if of_weight is None:
        return
    geometry = _geometry(weight.layout, *rest)
    args = (grad, x, weight, of_bias is not None, geometry)
    for count in _slice_counts(x.layout):
        sliced = vendor.weight_gradient_in_slices
        yield Call(f"slices-{count}", sliced, (*args, count), returns=(of_weight, of_bias), exact=False)
    if _suits_im2col(x.layout, weight.layout, geometry):
        yield Call("im2col", im2col.weight_gradient, args, returns=(of_weight, of_bias), exact=False)
