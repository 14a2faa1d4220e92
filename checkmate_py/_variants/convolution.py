"""Convolution: its backward split in two, and a choice of algorithm for each of the three passes.

A linear layer needs no split here, because its backward is already two matrix products.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from .._graph import GraphVariant, Layout, Node
from .._torch.flags import products_round_as_convolutions
from . import im2col, matmul, spatial, vendor
from .context import FLOATS, Context
from .registry import provides, splits
from .vendor import Geometry

aten = torch.ops.aten

_SLICE_COUNTS = (4, 16)
_LEAST_CHANNELS_PER_GROUP = 4  # below this, im2col's products are too thin to be worth timing


class _Pass(NamedTuple):
    slices: Any
    slabs: Any
    im2col: Any
    matmul: Any


_FORWARD = _Pass(vendor.forward_in_slices, spatial.forward, im2col.forward, matmul.forward)
_INPUT = _Pass(vendor.input_gradient_in_slices, spatial.input_gradient, im2col.input_gradient, matmul.input_gradient)
_WEIGHT = _Pass(
    vendor.weight_gradient_in_slices, spatial.weight_gradient, im2col.weight_gradient, matmul.weight_gradient
)


@splits(aten.convolution_backward.default)
def split_backward(node: Node) -> list[Node]:
    """The input's gradient does not need the input, and the weight's gradient is not needed soon."""
    variant = node.variants[0]
    parts = []
    for suffix, share in (("input", (True, False, False)), ("weight", (False, True, True))):
        wanted = [mine and asked for mine, asked in zip(share, variant.args[10], strict=True)]
        returns = tuple(value if asked else None for value, asked in zip(variant.returns, wanted, strict=True))
        if any(wanted):
            part = replace(variant, args=(*variant.args[:10], wanted), returns=returns)
            parts.append(replace(node, name=f"{node.name}.{suffix}", variants=[part]))
    return parts


def _geometry(weight: Layout, stride: list[int], padding: list[int], dilation: list[int], *rest: object) -> Geometry:
    transposed, output_padding, groups = rest[:3]
    assert isinstance(output_padding, list | tuple) and isinstance(groups, int)
    dims = len(weight.size) - 2
    full = [tuple(n) * (dims // len(n)) if n else (0,) * dims for n in (stride, padding, dilation, output_padding)]
    return Geometry(full[0], full[1], full[2], bool(transposed), full[3], groups)


def _is_usual(x: Layout, y: Layout, weight: Layout) -> bool:
    batched = len(x.size) == len(weight.size) in (3, 4, 5)
    return batched and all(each.numel and each.dtype == x.dtype in FLOATS for each in (x, y, weight))


def _suits_slabs(how: Geometry) -> bool:
    """A transposed convolution is the gradient of a plain one only if its output's padding is below the stride."""
    pairs = zip(how.output_padding[1:], how.stride[1:], strict=True)
    return not how.transposed or all(padding < stride for padding, stride in pairs)


def _is_product(weight: Layout, how: Geometry, *tensors: Layout) -> bool:
    plain = set(weight.size[2:]) == set(how.stride) == {1} and not any(how.padding) and not how.transposed
    return plain and how.groups == 1 and all(layout.is_channels_last for layout in tensors)


def _suits_im2col(x: Layout, weight: Layout, how: Geometry) -> bool:
    wide = how.groups == 1 or weight.size[1] >= _LEAST_CHANNELS_PER_GROUP
    return wide and not how.transposed and (x.is_contiguous or x.stride[1] != 1)


def _algorithms(
    functions: _Pass, args: tuple[Any, ...], x: Layout, y: Layout, weight: Layout, how: Geometry
) -> Iterator[GraphVariant]:
    """Each count of slices cuts finer than the one before."""
    if not _is_usual(x, y, weight):
        return
    for coarser, count in pairwise((1, *_SLICE_COUNTS)):
        few = x.size[0] <= coarser
        yield GraphVariant(
            f"slices-{count}", functions.slices, (*args, how, count), exact=False, frugal=True, spare=few
        )
        needless = x.size[0] >= _SLICE_COUNTS[0] or min(x.size[2], y.size[2]) < count
        if _suits_slabs(how):
            yield GraphVariant(
                f"slabs-{count}", functions.slabs, (*args, how, count), exact=False, frugal=True, spare=needless
            )
    if not products_round_as_convolutions(x.dtype, x.device):
        return
    if _is_product(weight, how, x, y):
        yield GraphVariant("matmul", functions.matmul, args, exact=False)
    elif _suits_im2col(x, weight, how):
        yield GraphVariant("im2col", functions.im2col, (*args, how), exact=False)


@provides("convolution", aten.convolution.default)
def convolution_forward(node: Node, context: Context) -> Iterator[GraphVariant]:
    x, weight, bias, *rest = node.variants[0].args
    out, how = node.variants[0].outputs[0].whole, _geometry(weight.layout, *rest)
    for variant in _algorithms(_FORWARD, (x, weight, bias, out), x.layout, out.layout, weight.layout, how):
        yield replace(variant, updates=((None, out.value),))


@provides("convolution", aten.convolution_backward.default)
def convolution_input_gradient(node: Node, context: Context) -> Iterator[GraphVariant]:
    grad, x, weight, _, *rest = node.variants[0].args
    output, how = node.variants[0].returns[0], _geometry(weight.layout, *rest)
    if output is None:
        return
    yield GraphVariant("shape-only", vendor.input_gradient, (grad, x.layout, weight, how), returns=(output,))
    mirrors = set(how.stride) == {1} and not how.transposed and min(how.opposite(weight.layout.size)) >= 0
    if mirrors and _is_usual(x.layout, grad.layout, weight.layout):
        mirrored = GraphVariant("as-forward", vendor.input_gradient_as_forward, (grad, weight, how), returns=(output,))
        yield replace(mirrored, exact=False, spare=set(weight.layout.size[2:]) == {1})
    out = output.whole
    for variant in _algorithms(_INPUT, (grad, weight, out), out.layout, grad.layout, weight.layout, how):
        yield replace(variant, updates=((None, output),))


@provides("convolution", aten.convolution_backward.default)
def convolution_weight_gradient(node: Node, context: Context) -> Iterator[GraphVariant]:
    grad, x, weight, _, *rest = node.variants[0].args
    (_, of_weight, of_bias), how = node.variants[0].returns, _geometry(weight.layout, *rest)
    if of_weight is not None:
        args = grad, x, weight, of_bias is not None
        for variant in _algorithms(_WEIGHT, args, x.layout, grad.layout, weight.layout, how):
            yield replace(variant, returns=(of_weight, of_bias))
