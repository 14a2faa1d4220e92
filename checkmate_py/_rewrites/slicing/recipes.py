"""Writes a region's parts as what `row_slices.run` takes."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count, pairwise
from typing import Any

from ..._graph import GraphVariant, Layout, Ref, Value, map_leaves
from .. import views
from ..instructions import Instruction, Slot, with_frees
from . import row_slices
from .parts import Operand, Part
from .region import Region, inner_steps
from .row_slices import LENGTH, Given, Recipe

_COUNTS = (4, 16, 64)
_FIRST_MADE = 10_000  # the slots below are those of the given tensors


def variants_for(region: Region, parts: Sequence[Part], results: Collection[Value], family: str) -> list[GraphVariant]:
    """Of the values that the parts make, just `results` leave the slices."""
    writer = _Writer(region)
    for part in parts:
        writer.add(part, results)
    given = tuple(how for _, how in writer.given)
    recipe = Recipe(with_frees(writer.instructions), given, region.rows, region.picked, _row_bytes(region, parts))
    tensors = [ref for ref, _ in writer.given]
    updates = tuple((None, ref.value) for ref, how in writer.given if how.role in ("result", "sum"))
    return [
        GraphVariant(f"slices-{n}", row_slices.run, (recipe, n, *tensors), updates=updates, family=family, exact=False)
        for n in _COUNTS
    ]


def slice_bytes(variant: GraphVariant, slices: int = 0) -> int:
    """The workspace that a sliced region is sure to need, in its own count of slices or this one. Else zero."""
    if variant.function is not row_slices.run:
        return 0
    recipe, own = variant.args[:2]
    nbytes: int = recipe.row_bytes * -(-recipe.rows // (slices or own))
    return nbytes


def _row_bytes(region: Region, parts: Sequence[Part]) -> int:
    last_read = {operand.ref.value: at for at, part in enumerate(parts) for operand in part.operands}
    most, held = 0, dict[Value, int]()
    for at, part in enumerate(parts):
        held |= {r.ref.value: r.width * r.ref.layout.dtype.itemsize for r in part.made if r.ref.value in region.wide}
        most = max(most, sum(held.values()))
        held = {value: nbytes for value, nbytes in held.items() if last_read.get(value, at) > at}
    return most


class _Writer:
    def __init__(self, region: Region) -> None:
        self.instructions: list[Instruction] = []
        self.given: dict[tuple[Ref, Given], Slot] = {}
        self._made: dict[Value, tuple[Slot, Operand]] = {}
        self._rows, self._numbers = region.rows, count(_FIRST_MADE)

    def add(self, part: Part, results: Collection[Value]) -> None:
        args = map_leaves(part.args, lambda arg: self._read(arg) if isinstance(arg, Operand) else arg)
        if part.function is row_slices.add_product:
            self.instructions.append(Instruction(part.function, (self._give(part.made[0].ref, Given("sum")), *args)))
            return
        slots = tuple(Slot(next(self._numbers)) if result else None for result in part.results)
        self.instructions.append(Instruction(part.function, args, part.kwargs, slots))
        for result, slot in ((r, s) for r, s in zip(part.results, slots, strict=True) if r and s):
            self._made[result.ref.value] = slot, result
            if result.role == "sum":
                self.instructions.append(Instruction(row_slices.add, (self._give(result.ref, Given("sum")), slot)))
            elif result.ref.value in results:
                layout = result.ref.layout
                flat = Layout.contiguous((result.rows, *layout.size[result.lead :]), layout.dtype, layout.device)
                given = self._give(Ref(result.ref.value, flat), Given("result", 1, result.rows != self._rows))
                self.instructions.append(Instruction(row_slices.write, (given, slot)))

    def _give(self, ref: Ref, how: Given) -> Slot:
        return self.given.setdefault((ref, how), Slot(len(self.given)))

    def _call(self, function: Any, *args: Any) -> Slot:
        slot = Slot(next(self._numbers))
        self.instructions.append(Instruction(function, args, results=(slot,)))
        return slot

    def _read(self, operand: Operand) -> Slot:
        if operand.ref.value not in self._made:
            return self._from_outside(operand)
        slot, made = self._made[operand.ref.value]
        for function, args in inner_steps(operand, made) or ():
            slot = self._call(function, slot, *args)
        return slot

    def _from_outside(self, operand: Operand) -> Slot:
        """What is expanded is given without its copies."""
        if operand.role == "whole":
            return self._give(operand.ref, Given("whole"))
        layout, lead = operand.ref.layout, operand.lead
        shape, stride = layout.size[lead:], layout.stride[lead:]
        size = tuple(n if step else 1 for n, step in zip(shape, stride, strict=True))
        moving = [(n, step) for n, step in zip(layout.size[:lead], layout.stride, strict=False) if n != 1]
        if not any(step for _, step in moving):
            row = self._give(Ref(operand.ref.value, replace(layout, size=size, stride=stride)), Given("whole"))
            return self._call(row_slices.spread, row, LENGTH, shape)
        if all(outer == n * step for (_, outer), (n, step) in pairwise(moving)):
            moving = [(math.prod(n for n, _ in moving), moving[-1][1])]
        sizes, steps = zip(*moving, strict=True)
        ref = Ref(operand.ref.value, replace(layout, size=sizes + size, stride=steps + stride))
        slot = self._give(ref, Given("rows", len(moving), operand.rows != self._rows))
        return slot if size == shape else self._call(views.expand, slot, shape)
