"""Chooses which of a forward group's values are stored for backward's fused kernels, which compute the others again."""

from collections.abc import Collection, Mapping, Sequence

import networkx as nx

from ..._graph import GraphVariant, Node, Value
from ..._graph.sizes import at_first_shape
from ..._variants.context import Context
from .groups import can_view, is_reduced

_WRITTEN = 2  # a value that is stored just for backward costs its writing too


def can_repeat(value: Value, maker: Node, variant: GraphVariant) -> bool:
    return not (maker.once or maker.kept or maker.moving or is_reduced(value, variant))


def stored_values(group: Sequence[Node], context: Context, fusable: Mapping[Node, GraphVariant]) -> set[Value]:
    """Those that other ops read, and the fewest bytes from which backward's kernels get the rest: a minimum cut."""
    made = {value: node for node in group for value in fusable[node].outputs}

    def is_needed_whole(value: Value, reader: Node) -> bool:
        if reader.kind != "backward" or reader not in fusable:
            return reader not in group
        return not all(can_view(ref) for ref in fusable[reader].refs if ref.value is value)

    stored = {v for v in made if v in context.results or any(is_needed_whole(v, r) for r in context.readers[v])}
    wanted = [v for v in made if v not in stored and any(r.kind == "backward" for r in context.readers[v])]
    return stored | _cheapest(wanted, made, stored, fusable) if wanted else stored


def _cheapest(
    wanted: Sequence[Value], made: Mapping[Value, Node], stored: Collection[Value], fusable: Mapping[Node, GraphVariant]
) -> set[Value]:
    network, pending = nx.DiGraph(), list(wanted)
    network.add_node("forward")
    network.add_edges_from(((value, "out"), "backward") for value in wanted)
    for value in pending:
        is_there = value not in made or value in stored
        nbytes = at_first_shape(value.nbytes) * (1 if is_there else _WRITTEN)
        network.add_edge((value, "in"), (value, "out"), capacity=nbytes)
        if is_there or not can_repeat(value, made[value], fusable[made[value]]):
            network.add_edge("forward", (value, "in"))
            continue
        for other in fusable[made[value]].inputs:
            network.add_edge((other, "out"), (value, "in"))
            pending += [other] if other not in pending else []
    _, (before, _) = nx.minimum_cut(network, "forward", "backward")
    return {value for value in pending if value in made and (value, "in") in before and (value, "out") not in before}
