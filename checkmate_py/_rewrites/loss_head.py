"""The last projection and its cross-entropy, in slices of rows, so that the logits are never whole.

Where the loss's gradient is one number and backward is linear in it, each slice's gradients are made right after its
loss, for a gradient of one, and backward only scales them. Otherwise backward computes each slice's logits again: with
label smoothing, with no reduction, and in float16, whose gradients underflow until they are scaled.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from .._graph import Graph, GraphVariant, Layout, Node, Ref, Value
from .._variants.context import Context
from . import row_slices
from .head_region import Region, find_region
from .parts import Operand, Part
from .row_slices import Instruction, Recipe, Slot

aten = torch.ops.aten

_COUNTS = (4, 16, 64)
_LEAST_ROWS = 16
_MEAN = 1


def _regions(graph: Graph) -> list[Region]:
    losses = [node for node in graph.nodes if node.variants[0].function is aten.nll_loss_forward.default]
    context = Context.of(graph)
    return [region for loss in losses if (region := find_region(graph, loss, context))]


def worthwhile(graph: Graph) -> list[str]:
    """The losses whose logits are twice as large as what they are projected from, and among the largest values."""
    found, largest = (
        [],
        max(
            (value.nbytes for node in graph.nodes if node.kind == "forward" for value in node.variants[0].outputs),
            default=0,
        ),
    )
    for region in _regions(graph):
        rows, width = _hidden(region).layout.size
        large = region.classes >= 2 * width and 4 * region.loss.variants[0].args[0].value.nbytes >= largest
        if rows >= _LEAST_ROWS and large and _rewritten(graph, region):
            found.append(region.loss.name)
    return found


def apply(graph: Graph, sites: Collection[str]) -> Graph:
    for site in sorted(sites):
        for region in _regions(graph):
            if region.loss.name == site:
                graph = replace(graph, nodes=_rewritten(graph, region) or graph.nodes)
    return graph


def slice_bytes(variant: GraphVariant) -> int:
    """The workspace that a sliced head is sure to need. Zero for any other variant."""
    if variant.function is not row_slices.run:
        return 0
    recipe, count = variant.args[:2]
    nbytes: int = recipe.row_bytes * -(-recipe.rows // count)
    return nbytes


def _hidden(region: Region) -> Ref:
    assert region.projection is not None
    return region.parts[region.projection].args[-2].ref


def _rewritten(graph: Graph, region: Region) -> list[Node] | None:
    """None if the region's ops wait for each other through ops outside it."""
    loss = region.loss
    forward, backward = ([p for n, p in region.parts.items() if n.kind == kind] for kind in ("forward", "backward"))
    _, target, weight, reduction, ignore_index = loss.variants[0].args
    (result, total), each = loss.variants[0].outputs, region.parts[loss].result.ref

    def node(suffix: str, variants: list[GraphVariant], kind: Any = "forward") -> Node:
        return Node(f"{loss.name}.{suffix}", kind, variants, loss.module, once=kind == "backward", line=loss.line)

    counting = target, weight, ignore_index, total.whole.layout.dtype
    new = [node("weight", [GraphVariant("default", row_slices.total_weight, counting, returns=(total,))])]
    if (grad := _only_gradient(graph, region, backward)) is None:
        new.append(node("slices", _variants(region, forward)))
        new += [node("backward", _variants(region, _with_needs(forward, backward)), "backward")] if backward else []
    else:
        one = Value(Layout.contiguous((), grad.layout.dtype, grad.layout.device), f"{loss.name}.one")
        new.append(node("one", [GraphVariant("default", aten.fill_.Scalar, (one.whole, 1), updates=((None, one),))]))
        results = [part.result.ref.value for part in backward if part.result.role != "wide"]
        early = {value: Value(value.layout, f"{value.name}.unscaled") for value in results}
        swaps = {grad: one.whole} | {value.whole: other.whole for value, other in early.items()}
        new.append(node("slices", _variants(region, forward + [_swapped(part, swaps) for part in backward])))
        for value, other in early.items():
            scaling = GraphVariant("default", aten.mul.Tensor, (other.whole, grad), returns=(value,))
            new.append(node(f"scale.{value.name}", [scaling], "backward"))
    if reduction:
        divisor = total.whole if reduction == _MEAN else None
        new.append(node("reduce", [GraphVariant("default", row_slices.reduce, (each, divisor), returns=(result,))]))
    return _in_order([node for node in graph.nodes if node not in region.parts], new, graph.boundary)


def _only_gradient(graph: Graph, region: Region, backward: list[Part]) -> Ref | None:
    """The one number that the region's backward reads from the rest of backward, if that is all."""
    late = {value for node in graph.nodes[graph.nodes.index(graph.boundary) :] for value in node.variants[0].outputs}
    read = {o.ref for part in backward for o in part.operands if o.ref.value in late and not o.role.startswith("wide")}
    first = backward[0].args[0].ref if backward and backward[0].function is aten.nll_loss_backward.default else None
    narrow = any(part.result.ref.layout.dtype == torch.float16 for part in region.parts.values())
    return first if first and read == {first} and not first.layout.size and region.is_linear and not narrow else None


def _swapped(part: Part, swaps: dict[Ref, Ref]) -> Part:
    def swap(item: Any) -> Any:
        return replace(item, ref=swaps.get(item.ref, item.ref)) if isinstance(item, Operand) else item

    return replace(part, args=tuple(map(swap, part.args)), result=swap(part.result))


def _with_needs(forward: list[Part], backward: list[Part]) -> list[Part]:
    parts = list(backward)
    for part in reversed(forward):
        read = {operand.ref.value for later in parts for operand in later.operands}
        if part.result.role == "wide" and part.result.ref.value in read:
            parts.insert(0, part)
    return parts


def _variants(region: Region, parts: list[Part]) -> list[GraphVariant]:
    given: dict[Ref, int] = {}
    wide: dict[Value, int] = {}

    def slot(item: Any) -> Any:
        if not isinstance(item, Operand):
            return item
        if item.role.startswith("wide"):
            return Slot(wide.setdefault(item.ref.value, len(wide)), item.role)
        return Slot(given.setdefault(item.ref, len(given)), item.role, item.fill)

    instructions = [
        Instruction(part.function, tuple(map(slot, part.args)), part.kwargs, slot(part.result)) for part in parts
    ]
    last_read = {wide.get(o.ref.value): at for at, part in enumerate(parts) for o in part.operands}
    instructions = [
        replace(s, frees=tuple(n for n in wide.values() if last_read.get(n) == at)) for at, s in enumerate(instructions)
    ]
    itemsizes, row_bytes, held = [value.whole.layout.dtype.itemsize for value in wide], 0, set[int]()
    for instruction in instructions:
        held |= {instruction.result.number} if instruction.result.role == "wide" else set()
        row_bytes = max(row_bytes, region.classes * sum(itemsizes[number] for number in held))
        held.difference_update(instruction.frees)
    recipe = Recipe(tuple(instructions), _hidden(region).layout.size[0], region.picked, row_bytes)
    updates = tuple((None, part.result.ref.value) for part in parts if part.result.role != "wide")
    return [
        GraphVariant(
            f"slices-{count}", row_slices.run, (recipe, count, *given), updates=updates, family="loss-head", exact=False
        )
        for count in _COUNTS
    ]


def _in_order(old: list[Node], new: list[Node], boundary: Node) -> list[Node] | None:
    """The old order, but a node that reads what a new one makes waits for it. New ones run as soon as they can."""
    ordered: list[Node] = []
    made: set[Value] = set()
    waiting = [node for node in new if node.kind == "forward"]
    for node in old:
        waiting.append(node)
        while ready := next((n for n in waiting if made.issuperset(n.variants[0].inputs)), None):
            waiting.remove(ready)
            ordered.append(ready)
            made.update(ready.variants[0].outputs)
            if ready is boundary:
                waiting += [other for other in new if other.kind == "backward"]
    late = ordered[ordered.index(boundary) :] if boundary in ordered else []
    return None if waiting or any(node.kind == "forward" for node in late) else ordered
