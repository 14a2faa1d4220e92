"""Finds the ops that touch the result of a projection to many more columns, if each treats every row by itself.

A value is *wide* if its rows are about as long as that result's: logits, an MLP's hidden layer, and their gradients.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise

import torch

from ..._graph import Graph, Layout, Node, Value
from ..._variants.context import Context
from .. import views
from .parts import Operand, Part, Unsuited, part_of, plain_variant
from .row_slices import Pick

aten = torch.ops.aten

_WIDENING = 2  # a projection makes at least this many columns of each
_NARROWEST = 4  # a wide value may be this many times narrower than the projection's


@dataclass
class Region:
    """`made` has each value that a slice makes, as its part gives it. It was found from the `projection`."""

    projection: Part
    parts: dict[Node, Part] = field(default_factory=dict)
    wide: set[Value] = field(default_factory=set)
    made: dict[Value, Operand] = field(default_factory=dict)
    rows: int = 0
    picked: Pick | None = None
    pads_exactly: bool = True  # each padding of a gradient with rows of zeros undoes the pick in one go

    @property
    def site(self) -> str:
        """That of a cross-entropy, as stored schedules have it, or else of the first op."""
        return next((node.name for node in self.parts if node.name.startswith("nll_loss_forward")), self.first.name)

    @property
    def first(self) -> Node:
        return next(iter(self.parts))

    @property
    def is_head(self) -> bool:
        """Forward ends in a few numbers for each row, and is not projected back."""
        products = (part for part in self.of_kind("forward") if part.is_product)
        return all(part.made[0].ref.value in self.wide for part in products)

    @property
    def wide_bytes(self) -> int:
        return max(value.nbytes for value in self.wide)

    def of_kind(self, kind: str) -> list[Part]:
        return [part for node, part in self.parts.items() if node.kind == kind]


class Finder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.context = graph, Context.of(graph)
        self.places = {node: at for at, node in enumerate(graph.nodes)}
        self._failed: set[tuple[Value, int, bool]] = set()

    def region_from(self, node: Node, takes_teachers: bool) -> Region | None:
        """None if the node is no projection, or if anything needs a wide value whole, as the caller does an output.

        Without `takes_teachers`, what is computed from weights that may move before backward stays outside.
        """
        variant = node.variants[0]
        if node.kind != "forward" or variant.function not in (aten.mm.default, aten.addmm.default, aten.bmm.default):
            return None
        seed, width = variant.outputs[0], variant.outputs[0].whole.layout.size[-1]
        if width < _WIDENING * variant.args[-1].layout.size[-2] or (node.moving and not takes_teachers):
            return None
        widths = {seed: width}
        try:
            region = Region(part_of(node, seed, width))
            self._grow(region, widths, takes_teachers)
            for kind in ("forward", "backward"):
                self._close_gaps(region, kind)
            region.parts = dict(sorted(region.parts.items(), key=lambda pair: self.places[pair[0]]))
            _check_rows(region)
        except Unsuited:
            self._failed.update((value, width, takes_teachers) for value in widths)
            return None
        return region

    def _grow(self, region: Region, widths: dict[Value, int], takes_teachers: bool) -> None:
        pending, full, narrow = list(widths), *(o.width for o in (region.projection.made[0], _projected(region)))
        for value in pending:
            if value in self.context.results or (value, full, takes_teachers) in self._failed:
                raise Unsuited
            for node in (self.context.maker[value], *self.context.readers[value]):
                if node in region.parts:
                    continue
                part = _enter(region, part_of(node, value, widths[value]))
                for each in part.operands[:-2] if part.is_product else (*part.operands, *part.made):
                    other, width = each.ref.value, _stored_width(each)
                    is_wide = width > narrow and _NARROWEST * width >= full and other not in widths
                    if is_wide and (other in region.made or self._can_make(other, width, takes_teachers)):
                        widths[other] = width
                        pending.append(other)
        region.wide = set(widths)

    def _can_make(self, value: Value, width: int, takes_teachers: bool) -> bool:
        """Any other wide value, such as an input or a dropout mask, is read from outside."""
        maker = self.context.maker.get(value)
        if maker is None or value in self.context.results or plain_variant(maker) is None:
            return False
        try:
            part = part_of(maker, value, width)
        except Unsuited:
            return False
        if part.is_product:
            return _WIDENING * part.operands[-2].width <= width and (takes_teachers or not maker.moving)
        return True

    def _close_gaps(self, region: Region, kind: str) -> None:
        """Takes in the narrow ops that lead from one part to another, as the logarithm of a row's sum does."""
        places = [self.places[node] for node in region.parts if node.kind == kind]
        later, following = set[Value](), []
        for node in self.graph.nodes[min(places) : max(places) + 1] if places else ():
            if node in region.parts or not later.isdisjoint(node.variants[0].inputs):
                later.update(node.variants[0].outputs)
                following.append(node)
        needed, between = set[Value](), []
        for node in reversed(following):
            if node in region.parts or not needed.isdisjoint(node.variants[0].outputs):
                needed.update(node.variants[0].inputs)
                between.append(node)
        for node in reversed(between):
            inner = [value for value in node.variants[0].inputs if value in later]
            if not all(value in region.made and region.made[value].role == "rows" for value in inner):
                raise Unsuited
            if node not in region.parts:
                _enter(region, part_of(node, inner[0], region.made[inner[0]].width))


def _projected(region: Region) -> Operand:
    return region.projection.operands[-2]


def _enter(region: Region, part: Part) -> Part:
    if not all(result.ref.layout.is_contiguous for result in part.made):
        raise Unsuited
    region.parts[part.node] = part
    region.made.update((result.ref.value, result) for result in part.made)
    return part


def _moving(operand: Operand) -> list[tuple[int, int]]:
    """The size and stride of each dimension of the lead that is longer than one."""
    layout = operand.ref.layout
    return [(n, step) for n, step in zip(layout.size[: operand.lead], layout.stride, strict=False) if n != 1]


def _stored_width(operand: Operand) -> int:
    """How far its rows lie apart. Zero if they are not all different."""
    return min((step for _, step in _moving(operand)), default=0) if operand.role == "rows" else 0


def inner_steps(operand: Operand, made: Operand) -> list[views.Step] | None:
    """From a row as its part makes it, to the row as `operand` reads it."""
    base, layout, lead = made.ref.layout, operand.ref.layout, operand.lead
    row = replace(layout, size=layout.size[lead:], stride=layout.stride[lead:], offset=layout.offset % made.width)
    return views.steps_to(Layout.contiguous(base.size[made.lead :], base.dtype, base.device), row)


def _pick_of(operand: Operand, made: Operand) -> Pick | None:
    """None if it reads every row, in order."""
    moving, width = _moving(operand), made.width
    is_ordered = all(a > (n - 1) * b for (_, a), (n, b) in pairwise(moving))
    if operand.role != "rows" or not is_ordered or any(not step or step % width for _, step in moving):
        raise Unsuited
    if inner_steps(operand, made) is None:
        raise Unsuited
    if operand.rows == made.rows:
        return None
    sizes, steps = tuple(n for n, _ in moving), tuple(step // width for _, step in moving)
    return Pick(made.rows, sizes, steps, operand.ref.layout.offset // width)


def _check_rows(region: Region) -> None:
    """Row i of each value must be the same row, or the i-th of one selection, such as `logits[:, :-1]`."""
    parts, picks = region.parts.values(), list[Pick]()
    if any(value not in region.made or region.made[value].role != "rows" for value in region.wide):
        raise Unsuited
    for operand in (operand for part in parts for operand in part.operands if operand.ref.value in region.made):
        made = region.made[operand.ref.value]
        if made.role != "rows":
            raise Unsuited
        if (pick := _pick_of(operand, made)) and pick not in picks:
            picks.append(pick)
    pads = [part for part in parts if part.placed]
    if len(picks) > 1 or (pads and not picks):
        raise Unsuited
    region.picked = next(iter(picks), None)
    region.rows = region.picked.rows if region.picked else region.projection.made[0].rows
    region.pads_exactly = all(part.placed and _pick_of(part.placed, part.made[0]) == region.picked for part in pads)
    counts = (region.rows, math.prod(picks[0].size) if picks else 0)
    for part in parts:
        with_rows = [each for each in (*part.operands, *part.made) if each.role == "rows"]
        is_summed = any(result.role == "sum" for result in part.made)
        for each in with_rows:
            is_on_the_way = part.node.kind == "backward" and each.ref.value in region.wide and not region.pads_exactly
            if each.rows not in counts[: 1 if is_summed else 2] and (is_summed or not is_on_the_way):
                raise Unsuited
