"""Keeps recomputation right when a buffer or a teacher's weight moves between forward and backward.

Eager allows that, and a write through `.data` cannot be noticed. So an op that reads such a tensor either runs once,
or runs again from a copy.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator

import torch

from .._graph import Graph, Node, Value
from .._torch import private
from .._torch.ops import is_pointwise

_SMALL_BYTES = 2**20


def guard_state(graph: Graph, weights: Collection[int], buffers: Collection[int], may_copy: bool) -> None:
    """Sets `graph.copied`, and marks nodes as kept. The graph's inputs are given by number."""
    copied = set()
    for buffer, nodes in _readers(graph, buffers).items():
        saved_bytes = sum(value.nbytes for node in nodes for value in node.variants[0].outputs)
        if may_copy and buffer.nbytes <= _SMALL_BYTES and buffer.nbytes < saved_bytes:
            copied.add(buffer.source)
            continue
        for node in nodes:
            node.kept = True
    graph.copied = frozenset(source for source in copied if source is not None)
    for node, _ in _teachers(graph, {*weights, *buffers} - graph.copied - graph.written):
        node.kept = True


def note_state(graph: Graph, weights: Collection[int], buffers: Collection[int]) -> None:
    """Sets each node's `moving`, for the rewrites that repeat forward's work inside an op of backward."""
    readers = _readers(graph, buffers)
    small = {buffer.source for buffer in readers if buffer.nbytes <= _SMALL_BYTES}
    for node, values in _teachers(graph, {*weights, *buffers} - small - graph.written):
        node.moving = tuple(values)
    for buffer, nodes in readers.items():
        for node in nodes:
            node.moving = tuple(dict.fromkeys((*node.moving, buffer)))


def _readers(graph: Graph, buffers: Collection[int]) -> dict[Value, list[Node]]:
    in_backward = {value for node in graph.nodes if node.kind == "backward" for value in node.variants[0].reads}
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in (node for node in graph.nodes if node.kind == "forward"):
        for value in node.variants[0].operands:
            if value.source in buffers and value.source not in graph.written:
                readers[value].append(node)
    for buffer, nodes in readers.items():
        if buffer.nbytes > _SMALL_BYTES:  # a weight in all but name, unless backward has no use for it
            nodes[:] = [] if buffer in in_backward or buffer.is_discrete else [n for n in nodes if not _is_cast(n)]
    return readers


def _teachers(graph: Graph, weights: Collection[int | None]) -> Iterator[tuple[Node, list[Value]]]:
    """What weights compute from data with no gradient, and those weights. A cast is the weight in another form."""
    forms: set[Value] = set()
    for node in (node for node in graph.nodes if node.kind == "forward" and not node.kept):
        operands = node.variants[0].operands
        read = [value for value in operands if value.source in weights or value in forms]
        if read and (len(read) == len(operands) or (_is_unpacking(node) and not node.has_gradient)):
            forms.update(node.variants[0].outputs)
        elif read and not node.has_gradient:
            yield node, read


def _is_cast(node: Node) -> bool:
    return node.variants[0].function is torch.ops.aten._to_copy.default


def _is_unpacking(node: Node) -> bool:
    """Arithmetic on a quantized weight, which may involve constants."""
    variant = node.variants[0]
    is_arithmetic = isinstance(variant.function, private.OpOverload) and is_pointwise(variant.function)
    return is_arithmetic and all(value.is_discrete for value in variant.outputs)
