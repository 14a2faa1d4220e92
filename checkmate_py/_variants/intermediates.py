"""Small values that stand in for large ones between forward and backward. Each is lossless."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from .._graph import GraphVariant, Layout, Node, Ref, Value
from . import bit_kernels, bits
from .activations import FORWARD_OF, sides
from .context import FLOATS, Context
from .registry import provides

aten = torch.ops.aten

_LEAST_ELEMENTS = 16


def _kernels(name: str, layout: Layout) -> dict[str, Any]:
    """A function of `bits` by the suffix of its variant's name. Plain ops use every core, and so may be faster."""
    compiled = {"-compiled": getattr(bit_kernels, name)} if bit_kernels.applies_to(layout) else {}
    return {"": getattr(bits, name), **compiled}


def _node(name: str, module: str, functions: dict[str, Any], args: tuple[Any, ...], made: Value) -> Node:
    variants = [
        GraphVariant(suffix[1:] or "default", f, args, updates=((None, made),)) for suffix, f in functions.items()
    ]
    return Node(name, "intermediate", variants, module, optional=True)


def _bits_of(value: Value, name: str, module: str, *bounds: float) -> tuple[Value, Node]:
    layout = value.whole.layout
    packed = Value(Layout.contiguous((bits.packed_length(layout.numel),), torch.uint8, layout.device), name)
    return packed, _node(name, module, _kernels("pack", layout), (value.whole, packed.whole, *bounds), packed)


def _from_bits(
    kernel: str, x: Ref, packed: Value, number: Any, variant: GraphVariant, context: Context
) -> Iterator[GraphVariant]:
    (output,) = variant.outputs
    for suffix, function in _kernels(kernel, x.layout).items():
        yield GraphVariant(
            f"from-bits{suffix}", function, (x, packed.whole, output.whole, number), updates=((None, output),)
        )
        if context.can_overwrite(x, output, variant):
            args, updates = (output.whole, packed.whole, output.whole, number), ((x.value, output),)
            yield GraphVariant(f"from-bits{suffix}-in-place", function, args, updates=updates, overwrites=x.value)


def _line_up(output: Value, x: Ref, flags: Ref) -> bool:
    """The three are dense, with their elements in one order."""
    layout = output.whole.layout
    alike = all(r.layout.same_order(layout) and r.layout.dtype == layout.dtype for r in (x, flags))
    return alike and flags.covers and layout.numel >= _LEAST_ELEMENTS


@provides("intermediate", *FORWARD_OF)
def activation_bits(node: Node, context: Context) -> Iterator[GraphVariant | Node]:
    """Which piece each element is on. ReLU's output is not zero exactly where the gradient passes, NaN included."""
    variant, found = node.variants[0], sides(node, context)
    if found is None or not _line_up(variant.outputs[0], variant.args[0], found[1]):
        return
    name, result = FORWARD_OF[variant.function], found[1].value
    bounds = {"relu": (), "leaky_relu": (0,), "hardtanh": variant.args[2:4]}[name]
    packed, packer = _bits_of(result, f"{node.name}.bits", context.maker[result].module, *bounds)
    yield packer
    # On the CPU, hardtanh's own kernel passes the gradient of a NaN or not, by the element's position.
    for other in _from_bits(
        "mask", variant.args[0], packed, variant.args[2] if name == "leaky_relu" else None, variant, context
    ):
        yield replace(other, exact=name != "hardtanh")


def dropout_factor(value: Value, context: Context) -> float | None:
    """If this is a dropout mask, a draw of zeros and ones over the share that is kept: its larger number."""
    variant = context.maker[value].variants[0] if value in context.maker else None
    if variant is None or variant.function is not aten.div_.Scalar or variant.updates[0][0] is None:
        return None
    draw, divisor = context.maker[variant.updates[0][0]].variants[0], variant.args[1]
    if draw.function is not aten.bernoulli_.float or not (draw.args[0].covers and variant.args[0].covers):
        return None
    layout = value.whole.layout
    if not isinstance(divisor, float) or not 0 < divisor <= 1 or layout.dtype not in FLOATS:
        return None
    factor = torch.ones(1, dtype=layout.dtype, device=layout.device).div_(divisor).item()  # a GPU rounds otherwise
    return factor if math.isfinite(factor) else None


@provides("intermediate", any_dtype=True)
def mask_bits(node: Node, context: Context) -> Iterator[Node]:
    """A dropout mask or any boolean tensor, unpacked instead of held or made again."""
    for value in node.variants[0].outputs if node.kind == "forward" else ():
        layout = value.layout
        if layout is None or not layout.is_dense or layout.numel < _LEAST_ELEMENTS or value in context.results:
            continue
        is_drawn = layout.dtype == torch.uint8 and node.variants[0].function is aten.bernoulli_.float
        factor = 1 if layout.dtype == torch.bool or is_drawn else dropout_factor(value, context)
        if factor is not None and context.read_in_backward(value):
            packed, packer = _bits_of(value, f"{value.name}.bits", node.module)
            args = packed.whole, value.whole, factor
            yield from (packer, _node(f"{value.name}.unpack", node.module, _kernels("unpack", layout), args, value))


@provides("intermediate", aten.mul.Tensor)
def dropout_from_bits(node: Node, context: Context) -> Iterator[GraphVariant]:
    variant = node.variants[0]
    x, mask = variant.args
    if (
        variant.function is aten.mul.Tensor
        and isinstance(x, Ref)
        and isinstance(mask, Ref)
        and x.value is not mask.value
    ):
        packed = context.offered.get(f"{mask.value.name}.bits")
        if packed and _line_up(variant.outputs[0], x, mask) and (factor := dropout_factor(mask.value, context)):
            yield from _from_bits("multiply", x, packed, factor, variant, context)


@provides("intermediate", aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def compact_pool_indices(node: Node, context: Context) -> Iterator[Node]:
    """An index into one channel's plane rarely needs more than two of its eight bytes."""
    variant = node.variants[0]
    indices = variant.returns[1]
    dims = 2 if variant.function is aten.max_pool2d_with_indices.default else 3
    plane = math.prod(variant.args[0].layout.size[-dims:])
    dtype = next((d for d in (torch.uint8, torch.uint16, torch.int32) if plane - 1 <= torch.iinfo(d).max), None)
    if indices and dtype and context.read_in_backward(indices):
        name, copy = f"{node.name}.compact", {"": aten.copy_.default}
        compact = Value(replace(indices.whole.layout, dtype=dtype), name)
        yield _node(name, node.module, copy, (compact.whole, indices.whole), compact)
        yield _node(f"{node.name}.widen", node.module, copy, (indices.whole, compact.whole), indices)
