"""Fuses the ops between the matrix products of a region that runs in slices."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from ..._graph import Node, map_leaves
from .. import views
from ..instructions import Instruction, Slot, with_frees
from ..slicing import row_slices
from . import kernels
from .meanings import is_fusable

_FREE = {row_slices.spread, *views.FUNCTIONS}


def with_fused_slices(node: Node) -> Node:
    """The node itself if it has nothing to fuse."""
    if node.variants[0].function is not row_slices.run:
        return node
    recipe = node.variants[0].args[0]
    instructions, fused = _gathered(recipe.instructions), list[Instruction]()
    for _, run in groupby(instructions, _can_fuse):
        members = list(run)
        later = {slot for each in instructions if all(each is not m for m in members) for slot in each.reads}
        is_worthwhile = _can_fuse(members[0]) and sum(each.function not in _FREE for each in members) > 1
        fused += [_as_one(members, later)] if is_worthwhile else members
    if len(fused) == len(instructions):
        return node
    recipe = replace(recipe, instructions=with_frees(fused))
    return replace(node, variants=[replace(each, args=(recipe, *each.args[1:])) for each in node.variants])


def _can_fuse(instruction: Instruction) -> bool:
    return is_fusable(instruction.function, instruction.kwargs)


def _gathered(instructions: Sequence[Instruction]) -> list[Instruction]:
    """In an order that has the fusable ones together: all products that can run, then all of those, and so on."""
    waiting, ordered = list(instructions), list[Instruction]()
    unmade, is_fusing = {slot for each in waiting for slot in each.makes}, False
    while waiting:
        for each in list(waiting):
            if _can_fuse(each) == is_fusing and unmade.isdisjoint(each.reads):
                waiting = [other for other in waiting if other is not each]
                unmade.difference_update(each.makes)
                ordered.append(each)
        is_fusing = not is_fusing
    return ordered


def _as_one(members: Sequence[Instruction], later: set[Slot]) -> Instruction:
    made = [slot for each in members for slot in each.makes]
    given = list(dict.fromkeys([row_slices.LENGTH, *(s for each in members for s in each.reads if s not in made)]))
    inner = {slot: Slot(at) for at, slot in enumerate((*given, *made))}

    def renumbered(tree: tuple) -> tuple:
        return tuple(map_leaves(tree, lambda leaf: inner[leaf] if isinstance(leaf, Slot) else leaf))

    body = [
        Instruction(each.function, renumbered(each.args), each.kwargs, renumbered(each.results)) for each in members
    ]
    outputs = tuple(slot for slot in made if slot in later)
    stretch = kernels.Stretch(tuple(body), renumbered(outputs), is_sliced=True)
    return Instruction(kernels.run, (stretch, *given), results=outputs)
