"""Adds a slice's gradient straight into its place in a sum.

Autograd first pads it with zeros to the whole tensor's size, and then adds all of that. Only the sign of a zero can
differ.
"""

from dataclasses import replace
from typing import Any

import torch

from .._graph import Graph, GraphVariant, Layout, Node, Ref
from .context import Context

aten = torch.ops.aten


def _selected(whole: Layout, _: Layout, dim: int, index: int) -> Layout:
    size, stride = list(whole.size), list(whole.stride)
    offset = index % size.pop(dim) * stride.pop(dim)
    return replace(whole, size=tuple(size), stride=tuple(stride), offset=offset)


def sliced_layout(whole: Layout, part: Layout, dim: int, start: int, _: int, step: int) -> Layout:
    length, stride = whole.size[dim], list(whole.stride)
    offset = (max(start + length, 0) if start < 0 else min(start, length)) * stride[dim]
    stride[dim] *= step
    return replace(whole, size=part.size, stride=tuple(stride), offset=offset)


_VIEW_OF: dict[Any, Any] = {aten.select_backward.default: _selected, aten.slice_backward.default: sliced_layout}


def sum_slices_in_place(graph: Graph) -> None:
    context, padders = Context.of(graph), set[Node]()
    for node in graph.nodes:
        variant = node.variants[0]
        if node.kind != "backward" or variant.function is not aten.add.Tensor or variant.kwargs:
            continue
        for total, padded in (variant.args, variant.args[::-1]):
            padder = context.maker.get(padded.value) if isinstance(padded, Ref) and isinstance(total, Ref) else None
            if padder and padder.variants[0].function in _VIEW_OF and _is_only_summed(padded, total, node, context):
                node.variants = _variants(variant, total, padder.variants[0])
                padders.add(padder)
                break
    graph.nodes = [node for node in graph.nodes if node not in padders]


def _is_only_summed(padded: Ref, total: Ref, node: Node, context: Context) -> bool:
    alone = context.readers[padded.value] == [node] and padded.value not in context.results
    output = node.variants[0].outputs[0]
    whole = padded == padded.value.whole and padded.layout.size == total.layout.size and padded.value is not total.value
    return alone and whole and context.can_overwrite(total, output, node.variants[0])


def _variants(add: GraphVariant, total: Ref, padder: GraphVariant) -> list[GraphVariant]:
    (output,), (grad, _, *where) = add.outputs, padder.args
    place = Ref(output, _VIEW_OF[padder.function](output.whole.layout, grad.layout, *where))
    copying = GraphVariant("default", aten.add_.Tensor, (place, grad), updates=((total.value, output),))
    if grad.value is total.value:
        return [copying]
    return [copying, replace(copying, name="in-place", overwrites=total.value, family="in-place")]
