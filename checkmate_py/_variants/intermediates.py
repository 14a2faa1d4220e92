"""Small values that stand in for large ones between forward and backward. Each is lossless."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from .._graph import Call, Layout, Node, Value
from . import bits
from .in_place import can_overwrite
from .registry import Context, variants

aten = torch.ops.aten

_RELUS = (aten.relu.default, aten.relu_.default)
_LEAST_ELEMENTS = 16


def _node(name: str, module: str, function: Any, args: tuple[Any, ...], made: Value) -> Node:
    call = Call("default", function, args, updates=((None, made),))
    return Node(name, "intermediate", [call], module, optional=True)


def _bits_of(value: Value, name: str, module: str) -> tuple[Value, Node]:
    layout = value.whole.layout
    packed = Value(Layout.contiguous((bits.packed_length(layout.numel),), torch.uint8, layout.device), name)
    return packed, _node(name, module, bits.pack, (value.whole, packed.whole), packed)


@variants("intermediate", aten.threshold_backward.default)
def relu_sign_bits(node: Node, context: Context) -> Iterator[Call | Node]:
    """ReLU's output is positive or NaN exactly where it is not zero, and there the gradient passes."""
    call = node.calls[0]
    grad, result, threshold = call.args
    (output,) = call.returns
    assert output is not None
    maker = context.maker.get(result.value)
    if maker is None or maker.calls[0].function not in _RELUS or threshold != 0:
        return
    whole_relu = all(ref.covers for ref in maker.calls[0].refs)
    alike = all(ref.layout.same_order(output.whole.layout) for ref in (grad, result))
    if not (whole_relu and alike and result.covers and result.layout.numel >= _LEAST_ELEMENTS):
        return
    packed, packer = _bits_of(result.value, f"{node.name}.bits", maker.module)
    yield packer
    yield Call("from-bits", bits.mask, (grad, packed.whole, output.whole), updates=((None, output),))
    if can_overwrite(grad, output, call, context):
        args = (output.whole, packed.whole, output.whole)
        yield Call("from-bits-in-place", bits.mask, args, updates=((grad.value, output),), overwrites=grad.value)


@variants("intermediate", aten.div_.Scalar, aten.native_dropout.default)
def dropout_bits(node: Node, context: Context) -> Iterator[Node]:
    """A mask, unpacked instead of drawn again. The CPU's is a draw of zeros and ones over the share that is kept."""
    call, divisor = node.calls[0], None
    if call.function is aten.native_dropout.default:
        value = call.returns[1]
    else:
        drawn, value = call.updates[0] if call.updates else (None, None)
        draw, divisor = context.maker[drawn].calls[0] if drawn else None, call.args[1]
        if (
            draw is None
            or draw.function is not aten.bernoulli_.float
            or not (draw.args[0].covers and call.args[0].covers)
        ):
            return
        if not isinstance(divisor, float) or not 0 < divisor <= 1:
            return
    if node.kind == "forward" and value and value.whole.covers and value.whole.layout.numel >= _LEAST_ELEMENTS:
        packed, packer = _bits_of(value, f"{node.name}.bits", node.module)
        yield packer
        yield _node(f"{node.name}.unpack", node.module, bits.unpack, (packed.whole, value.whole, divisor), value)


@variants("intermediate", aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def compact_pool_indices(node: Node, context: Context) -> Iterator[Node]:
    """An index into one channel's plane rarely needs more than two of its eight bytes."""
    call = node.calls[0]
    indices = call.returns[1]
    dims = 2 if call.function is aten.max_pool2d_with_indices.default else 3
    plane = math.prod(call.args[0].layout.size[-dims:])
    dtype = next((d for d in (torch.uint8, torch.uint16, torch.int32) if plane - 1 <= torch.iinfo(d).max), None)
    if indices and dtype and context.read_in_backward(indices):
        name = f"{node.name}.compact"
        compact = Value(replace(indices.whole.layout, dtype=dtype), name)
        yield _node(name, node.module, aten.copy_.default, (compact.whole, indices.whole), compact)
        yield _node(f"{node.name}.widen", node.module, aten.copy_.default, (indices.whole, compact.whole), indices)
