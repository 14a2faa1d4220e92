"""Keeps recomputation right when a buffer or a teacher's weight moves between forward and backward.

Eager allows that, and a write through `.data` cannot be noticed. So an op that reads such a tensor either runs once,
or runs again from a copy.
"""

from collections import defaultdict
from collections.abc import Collection

import torch

from .._graph import Graph, Node, Value
from .._torch import private
from .._torch.ops import is_pointwise

_SMALL_BYTES = 2**20


def guard_state(graph: Graph, weights: Collection[int], buffers: Collection[int], may_copy: bool) -> None:
    """Sets `graph.copied`, and marks nodes as kept. The graph's inputs are given by number."""
    forward = [node for node in graph.nodes if node.kind == "forward"]
    in_backward = {value for node in graph.nodes if node.kind == "backward" for value in node.variants[0].reads}
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in forward:
        for value in node.variants[0].operands:
            if value.source in buffers and value.source not in graph.written:
                readers[value].append(node)
    copied = set()
    for buffer, nodes in readers.items():
        if buffer.nbytes > _SMALL_BYTES:  # a weight in all but name, unless backward has no use for it
            nodes = [] if buffer in in_backward or buffer.is_discrete else [n for n in nodes if not _is_cast(n)]
        elif may_copy and buffer.nbytes < sum(value.nbytes for node in nodes for value in node.variants[0].outputs):
            copied.add(buffer.source)
            continue
        for node in nodes:
            node.kept = True
    graph.copied = frozenset(source for source in copied if source is not None)
    _keep_teachers(forward, {*weights, *buffers} - graph.copied - graph.written)


def _keep_teachers(forward: list[Node], weights: set[int]) -> None:
    """Keeps what weights compute from data with no gradient. A weight in another form, such as a cast, is not kept."""
    forms: set[Value] = set()
    for node in forward:
        operands = node.variants[0].operands
        are_weights = [value.source in weights or value in forms for value in operands]
        if node.kept or not any(are_weights):
            continue
        if all(are_weights) or (_is_unpacking(node) and not node.has_gradient):
            forms.update(node.variants[0].outputs)
        elif not node.has_gradient:
            node.kept = True


def _is_cast(node: Node) -> bool:
    return node.variants[0].function is torch.ops.aten._to_copy.default


def _is_unpacking(node: Node) -> bool:
    """Arithmetic on a quantized weight, which may involve constants."""
    variant = node.variants[0]
    is_arithmetic = isinstance(variant.function, private.OpOverload) and is_pointwise(variant.function)
    return is_arithmetic and all(value.is_discrete for value in variant.outputs)
