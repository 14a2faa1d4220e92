"""The graph of a training step, and the `runtime` functions that its ops may call."""

from .graph import Gradient, Graph, GraphVariant, Kind, Layout, Node, Ref, Value, map_leaves, map_refs, refs_in

__all__ = [
    "Gradient",
    "Graph",
    "GraphVariant",
    "Kind",
    "Layout",
    "Node",
    "Ref",
    "Value",
    "map_leaves",
    "map_refs",
    "refs_in",
]
