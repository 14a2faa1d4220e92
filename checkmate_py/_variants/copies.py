"""Drops the copy that autograd saves of what an in-place op is about to overwrite.

Values never change in the graph, so backward can read the original, and the solver decides whether to overwrite it.
"""

import torch

from .._graph import Graph, Ref, Value


def drop_saved_copies(graph: Graph) -> None:
    needed = set(graph.results)
    for node in graph.nodes:
        for variant in node.variants:
            needed.update(variant.inputs if node.kind != "backward" else (old for old, _ in variant.updates if old))
    originals: dict[Value, Value] = {}
    for node in graph.nodes:
        variant = node.variants[0]
        if node.kind == "forward" and variant.function is torch.ops.aten.clone.default:
            source, copy = variant.args[0], variant.outputs[0]
            if (
                copy not in needed
                and source.value.source is None
                and source.value.layout == source.layout == copy.layout
            ):
                originals[copy] = source.value
    graph.nodes = [node for node in graph.nodes if not originals.keys() & node.variants[0].outputs]
    for node in graph.nodes:
        if originals.keys() & node.variants[0].inputs:
            node.variants = [
                v.with_refs(lambda r: Ref(originals.get(r.value, r.value), r.layout)) for v in node.variants
            ]
