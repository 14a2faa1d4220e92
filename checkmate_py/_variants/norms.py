"""Batch norm computed again from its saved statistics, and the backward of norms from their output.

The latter divides by the scale. Such variants name it in `undoes`, and run only while it is safe to.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .._graph import GraphVariant, Node, Ref
from .._torch.ops import BATCH_NORMS
from .context import Context
from .registry import provides

aten = torch.ops.aten


@provides("saved-statistics", *BATCH_NORMS)
def batch_norm_from_statistics(node: Node, context: Context) -> Iterator[GraphVariant]:
    variant = node.variants[0]
    x, weight, bias, _, _, training = variant.args[:6]
    output, mean, inverse_std = variant.returns[:3]
    if not training or node.once or not (output and mean and inverse_std):
        return
    dtype = mean.whole.layout.dtype
    if not all(ref is None or (ref.layout.dtype, len(ref.layout.size)) == (dtype, 1) for ref in (weight, bias)):
        return
    # The CPU's kernel for contiguous tensors computes x * a + b from these same statistics, if they were not
    # rounded to be saved. One strided vector sends it down another path.
    on_cpu = x.layout.device.type == "cpu"
    exact = (
        on_cpu
        and all(ref.layout.is_contiguous for ref in variant.refs)
        and dtype == x.layout.dtype
        and dtype.itemsize >= 4
    )
    args = (x, weight, bias, mean.whole, inverse_std.whole)
    yield GraphVariant("from-statistics", normalize, args, returns=(output,), exact=exact)


def normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_std: Tensor) -> Tensor:
    scale = inverse_std if weight is None else inverse_std * weight
    return torch.native_batch_norm(x, scale, bias, mean, torch.ones_like(mean), False, 0.0, 0.0)[0]


def forward_of(statistic: Ref | None, at: int, context: Context) -> GraphVariant | None:
    """The norm that saved `statistic`, if its scale and shift, at `at`, are weights that can be checked up front."""
    maker = statistic and context.maker.get(statistic.value)
    variant = maker.variants[0] if maker else None
    if (
        variant is None
        or variant.updates
        or not (variant.function in BATCH_NORMS or variant.function is aten.native_layer_norm.default)
    ):
        return None
    return variant if all(ref is None or ref.value.source is not None for ref in variant.args[at : at + 2]) else None


@provides("output-activated", aten.native_batch_norm_backward.default, aten.cudnn_batch_norm_backward.default)
def batch_norm_from_output(node: Node, context: Context) -> Iterator[GraphVariant]:
    variant = node.variants[0]
    native = variant.function is aten.native_batch_norm_backward.default
    forward = forward_of(variant.args[5], 1, context)
    if forward and forward.args[5] and all(map(_holds_a_gain, forward.args[1:3])):
        grad, (weight, bias) = variant.args[0 if native else 1], forward.args[1:3]
        wanted = [value is not None for value in variant.returns]
        args = (grad, forward.outputs[0].whole, weight, bias, variant.args[6], wanted)
        yield replace(
            variant, name="from-output", function=batch_norm_backward, args=args, exact=False, undoes=(weight, bias)
        )


def _holds_a_gain(vector: Ref | None) -> bool:
    """The square of a scale over a deviation can leave the range of float16."""
    return vector is None or (vector.layout.dtype != torch.float16 and len(vector.layout.size) == 1)


def batch_norm_backward(
    grad: Tensor, y: Tensor, weight: Tensor | None, bias: Tensor | None, inverse_std: Tensor, wanted: list[bool]
) -> tuple[Tensor, ...]:
    """The output is an input with mean `bias` and deviation `weight`, so the usual kernel serves."""
    scale = torch.ones_like(inverse_std) if weight is None else weight.to(inverse_std.dtype)
    mean = torch.zeros_like(inverse_std) if bias is None else bias.to(inverse_std.dtype)
    gain = (scale * scale * inverse_std).to(inverse_std.dtype if weight is None else weight.dtype)
    return aten.native_batch_norm_backward.default(grad, y, gain, None, None, mean, 1 / scale, True, 0.0, wanted)


@provides("output-activated", aten.native_layer_norm_backward.default)
def layer_norm_from_output(node: Node, context: Context) -> Iterator[GraphVariant]:
    variant = node.variants[0]
    if forward := forward_of(variant.args[3], 2, context):
        grad, _, shape, _, inverse_std, weight, bias, wanted = variant.args
        args = (grad, forward.outputs[0].whole, shape, inverse_std, weight, bias, wanted)
        yield replace(
            variant, name="from-output", function=layer_norm_backward, args=args, exact=False, undoes=(weight, bias)
        )


def layer_norm_backward(
    grad: Tensor, y: Tensor, shape: list[int], inverse_std: Tensor, weight: Tensor | None, bias: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    """An input of mean zero that normalizes to the same stands in for the real one."""
    x = torch.empty_like(y).copy_(y) if bias is None else torch.sub(y, bias, out=torch.empty_like(y))
    x = (x if weight is None else x.div_(weight)).div_(inverse_std)
    mean = torch.zeros_like(inverse_std)
    return aten.native_layer_norm_backward.default(grad, x, shape, mean, inverse_std, weight, bias, wanted)
