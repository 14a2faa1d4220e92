"""The nodes that take the place of groups of ops, and the stretches that they run."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from ..._graph import Graph, GraphVariant, Node, Ref, Value, map_refs
from ..._torch import private
from ..._variants.context import Context
from .. import views
from ..instructions import Instruction, Slot
from . import kernels
from .groups import can_view, fusable_variants, groups_of
from .meanings import in_order
from .saving import can_repeat, stored_values

FUSE = "fuse"
_FIRST_MADE = 10_000  # the slots below are those of the arguments


class Fused(NamedTuple):
    """`repeated` are the ops of forward that it always computes again."""

    node: Node
    members: list[Node]
    repeated: tuple[Node, ...] = ()


def fused_nodes(graph: Graph, sites: Collection[str] | None) -> Iterator[Fused]:
    """A lone op is left as it is, unless it must compute a value of forward again."""
    context = Context.of(graph)
    fusable = fusable_variants(graph, context, sites)
    groups, places = groups_of(graph, context, fusable), {node: at for at, node in enumerate(fusable)}
    group_of = {node: group for group in groups for node in group}
    stored: set[Value] = set()
    for group in (group for group in groups if group[0].kind == "forward"):
        found = stored_values(group, context, fusable)
        stored.update(fusable[group[0]].outputs if found and _is_lone(group) else found)

    def is_internal(value: Value) -> bool:
        maker = context.maker[value]
        return maker in fusable and maker.kind == "forward" and value not in stored

    def repeated_for(values: Collection[Value], also: Collection[Value] = ()) -> list[Node]:
        found, pending = set[Node](), [value for value in values if is_internal(value) or value in also]
        for value in pending:
            if (maker := context.maker[value]) not in found:
                found.add(maker)
                pending += filter(is_internal, fusable[maker].inputs)
        return sorted(found, key=places.__getitem__)

    for group in groups:
        made = [value for node in group for value in fusable[node].outputs]
        if group[0].kind == "forward":
            outputs = [value for value in made if value in stored]
            if not (outputs and _is_lone(group)):
                yield Fused(_node(group, [_variant("fused", group, outputs, fusable)]), group)
            continue
        outputs = [v for v in made if v in context.results or any(r not in group for r in context.readers[v])]
        refs = [ref for node in group for ref in fusable[node].refs if ref.value.source is None]
        read, repeated = [ref.value for ref in refs], repeated_for([ref.value for ref in refs])
        if _is_lone(group) and not repeated:
            continue
        variants = [_variant("fused", [*repeated, *group], outputs, fusable)]
        spared = {
            value
            for value in stored.intersection(read) - {ref.value for ref in refs if not can_view(ref)}
            if not _is_lone(group_of[maker := context.maker[value]]) and can_repeat(value, maker, fusable[maker])
        }
        if spared:
            variants.append(_variant("fused-recomputing", [*repeated_for(read, spared), *group], outputs, fusable))
        yield Fused(_node(group, variants), group, tuple(repeated))


def _is_lone(group: Sequence[Node]) -> bool:
    """What was split from an op has no kernel of its own."""
    return len(group) == 1 and isinstance(group[0].variants[0].function, private.OpOverload)


def _node(group: Sequence[Node], variants: list[GraphVariant]) -> Node:
    last = group[-1]
    once, kept = any(node.once for node in group), any(node.kept for node in group)
    has_gradient = all(node.has_gradient for node in group if node.moving)
    return Node(f"{last.name}.fused", last.kind, variants, last.module, once, False, last.line, kept, (), has_gradient)


def _variant(
    name: str, nodes: Sequence[Node], outputs: Sequence[Value], fusable: Mapping[Node, GraphVariant]
) -> GraphVariant:
    instructions, given, made = list[Instruction](), dict[Ref, Slot](), dict[Value, Slot]()
    numbers = count(_FIRST_MADE)

    def call(function: Any, *args: Any) -> Slot:
        instructions.append(Instruction(function, args, results=(slot := Slot(next(numbers)),)))
        return slot

    def read(ref: Ref) -> Any:
        steps = views.steps_to(ref.value.whole.layout, ref.layout) if ref.value in made else None
        if steps is None:
            return given.setdefault(ref, Slot(len(given)))
        slot = made[ref.value]
        for function, args in steps:
            slot = call(function, slot, *args)
        return slot

    for variant in map(fusable.__getitem__, nodes):
        args = map_refs(variant.args, read)
        results = tuple(made.setdefault(value, Slot(next(numbers))) if value else None for value in variant.returns)
        instructions.append(Instruction(variant.function, args, dict(variant.kwargs), results))
    returned = tuple(call(in_order, made[value], views.storage_order(value.whole.layout)) for value in outputs)
    stretch = kernels.Stretch(tuple(instructions), returned)
    return GraphVariant(name, kernels.run, (stretch, *given), returns=tuple(outputs), family=FUSE, exact=False)
