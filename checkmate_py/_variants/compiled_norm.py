"""Offers `norm_kernels` for batch norm's forward, its recomputation and its backward, each also in place."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from .._graph import GraphVariant, Node, Ref, Value
from . import norm_kernels as kernels
from .context import Context
from .norms import forward_of
from .registry import provides

aten = torch.ops.aten


def _applies(variant: GraphVariant, *tensors: Ref) -> bool:
    single = all(ref.layout.dtype == torch.float32 for ref in variant.refs)
    vectors = all(len(ref.layout.size) == 1 or ref.layout.size == tensors[0].layout.size for ref in variant.refs)
    return single and vectors and kernels.applies_to(*(ref.layout for ref in tensors))


def _both_ways(variant: GraphVariant, output: Value | None, context: Context) -> Iterator[GraphVariant]:
    """The variant, given `output` as its last argument, and again with that over its first."""

    def filling(args: tuple, first: Ref) -> tuple:
        return first, *args[1:], output and output.whole

    first = variant.args[0]
    again = variant.args_again and filling(variant.args_again, first)
    yield replace(
        variant, args=filling(variant.args, first), args_again=again, updates=((None, output),) if output else ()
    )
    if output and context.can_overwrite(first, output, variant):
        again = variant.args_again and filling(variant.args_again, output.whole)
        yield replace(
            variant, name=f"{variant.name}-in-place", args=filling(variant.args, output.whole), args_again=again,
            updates=((first.value, output),), overwrites=first.value,
        )  # fmt: skip


@provides("compiled", aten.native_batch_norm.default)
def compiled_batch_norm(node: Node, context: Context) -> Iterator[GraphVariant]:
    variant = node.variants[0]
    x, weight, bias, running_mean, running_var, training, momentum, eps = variant.args
    output, mean, inverse_std = variant.returns
    if variant.updates or not (training and output and mean and inverse_std and _applies(variant, x, output.whole)):
        return
    args = x, weight, bias, running_mean, running_var, momentum, eps
    again = variant.args_again and (*args[:3], None, None, *args[5:])
    full = replace(
        variant, name="compiled", function=kernels.forward, args=args, args_again=again, exact=False, coarse=False
    )
    yield from _both_ways(replace(full, returns=(mean, inverse_std)), output, context)
    if not node.once:
        saved = x, weight, bias, mean.whole, inverse_std.whole
        quick = GraphVariant(
            "from-statistics-compiled", kernels.normalize, saved, family="saved-statistics", exact=False
        )
        yield from _both_ways(quick, output, context)


@provides("compiled", aten.native_batch_norm_backward.default)
def compiled_batch_norm_backward(node: Node, context: Context) -> Iterator[GraphVariant]:
    variant = node.variants[0]
    grad, x, weight, running_mean, running_var, mean, inverse_std, training, eps, _ = variant.args
    output, *sums = variant.returns
    if not _applies(variant, grad, x, *([output.whole] if output else [])):
        return
    statistics = (mean, inverse_std, None) if training else (running_mean, running_var, eps)
    usual = GraphVariant("compiled", kernels.backward, (grad, x, weight, *statistics), returns=tuple(sums), exact=False)
    yield from _both_ways(usual, output, context)
    forward = forward_of(mean, 1, context) if training else None
    if forward and _applies(forward, grad, y := forward.outputs[0].whole):
        scale, shift = forward.args[1:3]
        undoing = replace(
            usual, name="from-output-compiled", function=kernels.backward_from_output, undoes=(scale, shift)
        )
        yield from _both_ways(
            replace(undoing, args=(grad, y, scale, shift, inverse_std), family="output-activated"), output, context
        )
