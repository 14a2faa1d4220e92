"""Gives the weights' gradients to autograd during backward, so that they stop counting there.

That is right when each is added into a gradient that exists, or used up by a hook. The solver sees two more ops for
each group of weights. One makes a token that every reader of those weights and gradients needs. The other takes the
gradients and destroys the token, so nothing reads a weight after a hook may have changed it.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from .._graph import Gradient, Graph, GraphVariant, Kind, Node, Value

_GROUPS = 32  # each costs the host about as much as ten ops, and with fewer, more gradients wait for their group


def apply(graph: Graph, weights: Collection[int]) -> Graph:
    """`graph` has all its variants. `weights` are graph inputs, by number."""
    users: dict[Value | int, list[int]] = defaultdict(list)
    for at, node in enumerate(graph.nodes):
        for value in {value for variant in node.variants for value in (*variant.reads, *variant.outputs)}:
            users[value if value.source is None else value.source].append(at)
    places = {g: users[g.source] + users[g.ref.value] for g in graph.gradients if g.source in weights}
    before, after = defaultdict[int, list[Node]](list), defaultdict[int, list[Node]](list)
    tokens: dict[Value | int | None, Value] = {}
    for number, group in enumerate(_groups(sorted(places, key=lambda g: max(places[g]))), 1):
        steady, done = Value(None, f"weights_{number}"), Value(None, f"gradients_{number}")
        tokens |= {key: steady for gradient in group for key in (gradient.source, gradient.ref.value)}
        opening = GraphVariant("default", None, token=steady, family="boundary")
        taken = (*(gradient.ref.value for gradient in group), steady)
        closing = GraphVariant("default", None, overwrites=steady, family="boundary", waits_for=taken, token=done)
        first = min(min(places[gradient]) for gradient in group)
        kind: Kind = "backward" if graph.nodes[first].kind == "backward" else "forward"
        before[first].append(Node(steady.name, kind, [opening], once=True))
        after[max(places[group[-1]])].append(Node(done.name, "backward", [closing], once=True))

    def waiting(node: Node) -> Node:
        variants = []
        for variant in node.variants:
            needed = (tokens.get(value if value.source is None else value.source) for value in variant.reads)
            more = tuple(dict.fromkeys(filter(None, needed)))
            variants.append(replace(variant, waits_for=(*variant.waits_for, *more)) if more else variant)
        return node if node is graph.boundary else replace(node, variants=variants)

    nodes = [part for at, node in enumerate(graph.nodes) for part in (*before[at], waiting(node), *after[at])]
    return replace(graph, nodes=nodes, releases=tuple(node for each in after.values() for node in each))


def _groups(gradients: list[Gradient]) -> list[list[Gradient]]:
    most_bytes = sum(gradient.ref.value.nbytes for gradient in gradients) / _GROUPS
    groups: list[list[Gradient]] = []
    held_bytes = 0
    for gradient in gradients:
        nbytes = gradient.ref.value.nbytes
        if not groups or (held_bytes + nbytes > 2 * most_bytes and min(held_bytes, nbytes) > most_bytes / 2):
            groups.append([])
            held_bytes = 0
        groups[-1].append(gradient)
        held_bytes += nbytes
    return groups
