"""Cuts the part that can be fused out of ops that draw numbers or keep statistics."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from ..._graph import Graph, GraphVariant, Node, Ref, Value
from ..._variants import norm_kernels
from ..._variants.context import Context
from ..._variants.intermediates import dropout_factor
from .meanings import normalized, scaled_mask

aten = torch.ops.aten

_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default)


def split(graph: Graph, sites: Collection[str] | None) -> Graph:
    """At these sites, or wherever it can. The fusable part keeps the op's name."""
    context, new = Context.of(graph), dict[Node, list[Node]]()
    for node in graph.nodes:
        if node.kind == "forward" and (sites is None or node.name in sites):
            new |= _norm(node, context) if node.variants[0].function in _NORMS else _mask(node, context)
    return replace(graph, nodes=[part for node in graph.nodes for part in new.get(node, (node,))])


def _mask(node: Node, context: Context) -> dict[Node, list[Node]]:
    """The CPU's dropout draws the same into bytes, which are smaller. Inductor reads them faster than booleans."""
    variant = node.variants[0]
    if not variant.updates or variant.updates[0][1].whole.layout.device.type != "cpu":
        return {}
    drawn, mask = variant.updates[0]
    if drawn is None or (factor := dropout_factor(mask, context)) is None:
        return {}
    drawing, layout = context.maker[drawn], mask.whole.layout
    if context.readers[drawn] != [node] or drawn.layout != layout or drawing.variants[0].updates[0][0] is not None:
        return {}
    flags = Value(replace(layout, dtype=torch.uint8), drawn.name)
    draw = replace(drawing.variants[0], args=(flags.whole, *drawing.variants[0].args[1:]), updates=((None, flags),))
    scale = GraphVariant("default", scaled_mask, (flags.whole, factor, layout.dtype), returns=(mask,))
    return {drawing: [replace(drawing, variants=[draw])], node: [replace(node, variants=[scale])]}


def _norm(node: Node, context: Context) -> dict[Node, list[Node]]:
    """A batch norm in training becomes its statistics, which are kept, and a pointwise op."""
    variant = node.variants[0]
    x, weight, bias, running_mean, running_var, training, momentum, eps = variant.args
    output, mean, inverse_std = variant.returns[:3]
    if variant.updates or not (training and output and mean and inverse_std and x.layout.numel):
        return {}
    dtype, vectors = mean.whole.layout.dtype, [ref.layout for ref in variant.args[1:5] if ref is not None]
    is_plain = all(layout.dtype == dtype and layout.stride == (1,) for layout in vectors)
    if dtype.itemsize < 4 or not is_plain or (running_mean is None and x.layout.dtype != dtype):
        return {}
    function = norm_kernels.statistics if norm_kernels.applies_to(x.layout) else statistics
    args, made = (x, running_mean, running_var, momentum, eps), (mean, inverse_std)
    counting = replace(variant, function=function, args=args, args_again=None, returns=made, exact=False, coarse=False)
    args_of_rest = x, weight, bias, mean.whole, inverse_std.whole
    rest = GraphVariant("default", normalized, args_of_rest, returns=(output,), exact=False)
    new = {
        node: [
            replace(node, name=f"{node.name}.statistics", variants=[counting], once=True),
            replace(node, variants=[rest], once=False, kept=False),
        ]
    }
    for reader in context.readers[mean]:
        if (backward := reader.variants[0]).function is aten.cudnn_batch_norm_backward.default:
            new[reader] = [replace(reader, variants=[_without_cudnn(backward)])]
    return new


def _without_cudnn(backward: GraphVariant) -> GraphVariant:
    """cuDNN's backward wants notes that only its own forward leaves."""
    x, grad, weight, _, _, mean, inverse_std, eps = backward.args[:8]
    args: tuple[Ref | object, ...] = grad, x, weight, None, None, mean, inverse_std, True, eps, [True] * 3
    return replace(backward, function=aten.native_batch_norm_backward.default, args=args, exact=False)


def statistics(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float, eps: float
) -> tuple[Tensor, Tensor]:
    mean, variance = torch.batch_norm_update_stats(x, running_mean, running_var, momentum)
    return mean, variance.add_(eps).rsqrt_()
