"""The nodes that take the place of a region's ops.

Where all of a head's backward is linear in one number, each slice's gradients are made right after its loss, for a
gradient of one, and backward only scales them. Otherwise backward computes each slice's wide values again: in an MLP,
in a loss such as DPO's, where a row's gradient depends on other rows, and in float16, whose gradients underflow until
they are scaled.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._graph import GraphVariant, Kind, Layout, Node, Ref, Value, map_leaves, runtime
from ..._torch import private
from ..._variants.decisions import decides
from . import row_slices
from .linearity import is_gradient, is_linear
from .parts import Operand, Part, plain_variant
from .recipes import variants_for
from .region import Finder, Region

aten = torch.ops.aten

LOSS_HEAD, ROW_SLICES = "loss-head", "row-slices"
_SMALL_BYTES = 2**20


class Sliced:
    """`nodes` is empty if the region cannot be run in slices. If it `may_differ`, a new plan should not do so."""

    def __init__(self, region: Region, finder: Finder) -> None:
        self.region, self.family = region, LOSS_HEAD if region.is_head else ROW_SLICES
        self._finder, self._makers = finder, finder.context.maker
        self._forward, self._backward = region.of_kind("forward"), region.of_kind("backward")
        self._after = [node for part in region.parts.values() for node in part.after]
        self.may_differ = False
        self.repeated: list[Part] = []  # forward's parts that backward runs again
        # The rows that are not picked are computed too. Until their gradient is cleared, it must come to nothing.
        bent = [part for part in self._backward if not is_linear(part.node, self._makers)]
        unclear = (o for part in bent for o in part.operands if o.role == "rows" and o.rows != region.rows)
        self.nodes: list[Node] = []
        if region.pads_exactly or not any(unclear):
            nodes = (not bent and region.is_head and self._at_once()) or self._again()
            self.nodes = nodes and [*nodes, *self._after]

    def _node(self, suffix: str, variants: list[GraphVariant], kind: Kind = "forward", once: bool = False) -> Node:
        place = next((node for node in self.region.parts if node.name == self.region.site), self.region.first)
        return Node(f"{place.name}.{suffix}", kind, variants, place.module, once or kind == "backward", line=place.line)

    def _slices(self, parts: Sequence[Part], results: Iterable[Value]) -> Node:
        """Forward's node. It runs once if it decides anything, which another count of slices could decide otherwise."""
        nodes, readers = [part.node for part in self._forward], self._finder.context.readers
        is_once = any(node.once or (decides(node, readers) and self._is_read_outside(node)) for node in nodes)
        new = self._node("slices", variants_for(self.region, parts, set(results), self.family), once=is_once)
        return replace(new, has_gradient=all(node.has_gradient for node in nodes if node.moving))

    def _is_read_outside(self, node: Node) -> bool:
        return not self.region.wide.issuperset(node.variants[0].outputs)

    def _leaving(self, parts: Sequence[Part], inside: Sequence[Part]) -> list[Value]:
        """What `parts` make that anything needs but those `inside`."""
        context, nodes = self._finder.context, {part.node for part in inside}
        ended = {value for node in self._after for value in node.variants[0].inputs} | context.results
        made = (r for part in parts for r in part.made if r.ref.value not in self.region.wide)
        return [
            result.ref.value
            for result in made
            if result.role == "sum"
            or result.ref.value in ended
            or not nodes.issuperset(context.readers[result.ref.value])
        ]

    def _again(self) -> list[Node]:
        forward, backward, region = self._forward, self._backward, self.region
        repeated: list[Part] = []
        for part in reversed(forward):
            read = {operand.ref.value for later in (*repeated, *backward) for operand in later.operands}
            if any(result.ref.value in region.wide & read for result in part.made):
                repeated.insert(0, part)
        # Eager has no use for these in backward, so they may have moved by then.
        moving = dict.fromkeys(value for part in repeated for value in part.node.moving if value not in region.made)
        if sum(value.nbytes for value in moving) > max(_SMALL_BYTES, region.wide_bytes // 2):
            return []
        copies = {v: Value(v.layout, f"{region.site}.copy_{at}") for at, v in enumerate(moving, 1)}
        copying = (GraphVariant("default", runtime.copy, (v.whole, v.layout), returns=(c,)) for v, c in copies.items())
        new = [self._node(f"copy_{at}", [variant], once=True) for at, variant in enumerate(copying, 1)]
        read_again = (o.ref.value for part in repeated for o in part.operands if o.ref.value not in region.wide)
        results = [*self._leaving(forward, forward), *read_again]
        new.append(self._slices([_swapped(part, copies) for part in forward], results))
        if backward:
            parts = [*(_swapped(part, copies) for part in repeated), *backward]
            variants = variants_for(region, parts, self._leaving(backward, backward), self.family)
            new.append(self._node("backward", variants, "backward"))
        readers, self.repeated = self._finder.context.readers, repeated
        self.may_differ = any(decides(part.node, readers) for part in repeated) or any(map(_searches, backward))
        return new

    def _at_once(self) -> list[Node]:
        if (found := self._only_gradient()) is None:
            return []
        (grad, chain), site, everything = found, self.region.site, [*self._forward, *self._backward]
        results = self._leaving(self._backward, everything)
        dtypes = {r.ref.layout.dtype for part in everything for r in part.made}
        dtypes |= {value.whole.layout.dtype for node in chain for value in node.variants[0].outputs}
        if torch.float16 in dtypes or not all(
            is_gradient(value, self._makers) or value not in self._makers for value in results
        ):
            return []
        one = Value(grad.layout, f"{site}.one")
        new = [self._node("one", [GraphVariant("default", aten.fill_.Scalar, (one.whole, 1), updates=((None, one),))])]
        swaps = {grad: one} | {value: Value(value.layout, f"{value.name}.unscaled") for value in results}
        for node in chain:
            variant, (old,) = plain_variant(node), node.variants[0].outputs
            assert variant is not None
            swaps[old] = early = Value(old.layout, f"{site}.{old.name}")
            made: Any = {"updates": ((None, early),)} if variant.updates else {"returns": (early,)}
            variant = variant.with_refs(lambda ref: Ref(swaps.get(ref.value, ref.value), ref.layout))
            new.append(self._node(node.name, [replace(variant, name="default", **made)]))
        parts = [*self._forward, *(_swapped(part, swaps) for part in self._backward)]
        new.append(self._slices(parts, [*self._leaving(self._forward, everything), *map(swaps.__getitem__, results)]))
        number = Ref(grad, Layout.contiguous((), grad.whole.layout.dtype, grad.whole.layout.device))
        for value in results:
            scaling = GraphVariant("default", aten.mul.Tensor, (swaps[value].whole, number), returns=(value,))
            new.append(self._node(f"scale.{value.name}", [scaling], "backward"))
        return new

    def _only_gradient(self) -> tuple[Value, list[Node]] | None:
        """The one number from which all comes that the region's backward reads of the rest of backward, and how."""
        makers, places, region = self._makers, self._finder.places, self.region
        read = {o.ref.value for part in self._backward for o in part.operands if o.ref.value not in region.made}
        late, chain = {value for value in read if value in makers and makers[value].kind != "forward"}, list[Node]()
        # Stored schedules of a lone cross-entropy name the ops that it has without such a chain.
        projections = sum(part.is_product for part in self._forward)
        may_chain = projections > 1 or all(part.function is not row_slices.losses for part in self._forward)
        while late:
            value = max(late, key=lambda each: (not is_gradient(each, makers), places[makers[each]]))
            if len(late) == 1 and value.whole.layout.numel == 1 and is_gradient(value, makers):
                return None if read & self._later_in_forward() else (value, sorted(chain, key=places.__getitem__))
            node = makers[value]
            if not may_chain or len(node.variants[0].outputs) > 1 or not is_linear(node, makers):
                return None
            chain.append(node)
            read.update(node.variants[0].inputs)
            late = (late - {value}) | {v for v in node.variants[0].inputs if makers[v].kind != "forward"}
        return None

    def _later_in_forward(self) -> set[Value]:
        """What forward has only once the last slice is done."""
        graph, places = self._finder.graph, self._finder.places
        later = {result.ref.value for part in self._forward for result in part.made}
        ends = [node for node in self._after if node.kind == "forward"]
        for node in (*ends, *graph.nodes[places[self.region.first] : places[graph.boundary]]):
            if node not in self.region.parts and not later.isdisjoint(node.variants[0].inputs):
                later.update(node.variants[0].outputs)
        return later


def _searches(part: Part) -> bool:
    """`amax`'s backward looks for the maximum among the elements, and would not find it if they were made again."""
    tensors = [operand for operand in part.operands if not operand.ref.value.is_discrete]
    return private.op_name(part.function) in ("eq", "ne") and len(tensors) > 1


def _swapped(part: Part, swaps: Mapping[Value, Value]) -> Part:
    def swap(item: Any) -> Any:
        is_swapped = isinstance(item, Operand) and item.ref.value in swaps
        return replace(item, ref=Ref(swaps[item.ref.value], item.ref.layout)) if is_swapped else item

    return replace(part, args=map_leaves(part.args, swap), results=tuple(map(swap, part.results)))
