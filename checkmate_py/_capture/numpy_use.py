"""Dynamo turns NumPy's arrays and numbers into tensors, which round and promote otherwise. Few uses are safe."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from .._torch.private_dynamo import is_numpys

_CONVERSIONS = (torch.as_tensor, torch.from_numpy, torch.tensor)
_COMMUTING = (operator.add, operator.mul)
_ARITHMETIC = (
    *_COMMUTING, operator.sub, operator.truediv, operator.iadd, operator.imul, operator.isub, operator.itruediv
)  # fmt: skip


def unsafe_uses(graph: fx.Graph) -> Iterator[fx.Node]:
    for node in graph.nodes:
        from_numpy = list(filter(is_numpys, node.all_input_nodes))
        if is_numpys(node):
            is_safe = node.op == "placeholder" or (from_numpy == node.all_input_nodes and _is_double(node))
        else:
            is_safe = not from_numpy or node.target in _CONVERSIONS or _scales(node)
        if not is_safe:
            yield node


def _example(item: Any) -> Any:
    return item.meta.get("example_value") if isinstance(item, fx.Node) else None


def _is_double(item: Any) -> bool:
    example = _example(item)
    return isinstance(example, torch.Tensor) and example.ndim == 0 and example.dtype == torch.float64


def _scales(node: fx.Node) -> bool:
    """Beside a floating tensor with dimensions, a number acts as a tensor without any does."""
    if node.target not in _ARITHMETIC:
        return False
    is_first = isinstance(node.args[0], fx.Node) and is_numpys(node.args[0])
    other, number = node.args[::-1] if is_first else node.args
    tensor = _example(other)
    if not (_is_double(number) and isinstance(tensor, torch.Tensor) and tensor.ndim and tensor.is_floating_point()):
        return False
    return not is_first or (node.target in _COMMUTING and tensor.dtype.itemsize >= 4)
