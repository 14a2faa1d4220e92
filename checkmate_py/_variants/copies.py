"""Drops the copy that autograd saves of what an in-place op is about to overwrite.

Values never change in the graph, so backward can read the original, and the solver decides whether to overwrite it.
"""

import torch

from .._graph import Graph, Ref, Value


def drop_saved_copies(graph: Graph) -> None:
    needed = set(graph.results)
    for node in graph.nodes:
        for call in node.calls:
            needed.update(call.inputs if node.kind != "backward" else (old for old, _ in call.updates if old))
    originals: dict[Value, Value] = {}
    for node in graph.nodes:
        call = node.calls[0]
        if node.kind == "forward" and call.function is torch.ops.aten.clone.default:
            source, copy = call.args[0], call.outputs[0]
            if (
                copy not in needed
                and source.value.source is None
                and source.value.layout == source.layout == copy.layout
            ):
                originals[copy] = source.value
    graph.nodes = [node for node in graph.nodes if not originals.keys() & node.calls[0].outputs]
    for node in graph.nodes:
        if originals.keys() & node.calls[0].inputs:
            node.calls = [c.with_refs(lambda r: Ref(originals.get(r.value, r.value), r.layout)) for c in node.calls]
