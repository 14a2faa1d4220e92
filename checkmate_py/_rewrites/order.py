"""Puts new nodes into a graph's order."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence

from .._graph import Graph, Node, Value


def in_order(graph: Graph, replacing: Mapping[Node, Sequence[Node]]) -> list[Node] | None:
    """Each node's place goes to those that replace it, but a node waits for what it reads.

    None if some wait for each other, or if forward would wait for backward.
    """
    nodes = [new for old in graph.nodes for new in replacing.get(old, (old,))]
    readers: dict[Value, list[int]] = defaultdict(list)
    missing = []
    for at, node in enumerate(nodes):
        needed = {*node.follows, *(value for variant in node.variants for value in variant.inputs)}
        missing.append(len(needed))
        for value in needed:
            readers[value].append(at)
    ready, ordered = [at for at, count in enumerate(missing) if not count], []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for at in (at for value in ordered[-1].variants[0].outputs for at in readers.pop(value, ())):
            missing[at] -= 1
            if not missing[at]:
                heapq.heappush(ready, at)
    if len(ordered) < len(nodes) or any(node.kind == "forward" for node in ordered[ordered.index(graph.boundary) :]):
        return None
    return ordered
