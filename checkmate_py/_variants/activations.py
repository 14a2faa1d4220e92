"""The backward of a piecewise linear activation, from its output or from its input. Both pick the same piece."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from .._graph import GraphVariant, Node, Ref
from .._torch import private
from .context import FLOATS, Context
from .registry import provides

aten = torch.ops.aten

FORWARD_OF: dict[Any, str] = {
    aten.threshold_backward.default: "relu",
    aten.leaky_relu_backward.default: "leaky_relu",
    aten.hardtanh_backward.default: "hardtanh",
}
_DEFAULTS = {"relu": (), "leaky_relu": (0.01,), "hardtanh": (-1, 1)}


def _shows_its_piece(name: str, settings: tuple[Any, ...], dtype: torch.dtype) -> bool:
    """A bound that the dtype cannot hold is rounded in the output, which may then lie inside it."""
    if name == "hardtanh":
        return settings[0] < settings[1] and all(torch.tensor(b, dtype=dtype).item() == b for b in settings)
    return settings[0] == 0 if name == "relu" else settings[0] >= 0


def sides(node: Node, context: Context) -> tuple[Ref, Ref] | None:
    """The input and the output of the activation that `node` is the backward of, if either would do."""
    backward = node.variants[0]
    name, saved = FORWARD_OF[backward.function], backward.args[1]
    settings = tuple(backward.args[2 : 2 + len(_DEFAULTS[name])])
    if saved.layout.dtype not in FLOATS or not _shows_its_piece(name, backward.args[2:], saved.layout.dtype):
        return None
    for other in (context.maker.get(saved.value), *context.readers.get(saved.value, ())):
        variant = other and other.kind == "forward" and next((v for v in other.variants if not v.updates), None)
        if variant and isinstance(variant.function, private.OpOverload) and private.op_name(variant.function) == name:
            x, *given = variant.args
            result = variant.outputs[0].whole
            if (*given, *_DEFAULTS[name][len(given) :]) == settings and saved in (x, result):
                return x, result
    return None


@provides("output-activated", *FORWARD_OF)
def activation_from_either_side(node: Node, context: Context) -> Iterator[GraphVariant]:
    variant = node.variants[0]
    if found := sides(node, context):
        x, result = found
        if variant.args[1] == result:
            if x.value.source is None:
                yield replace(
                    variant, name="from-input", args=(variant.args[0], x, *variant.args[2:]), family="input-activated"
                )
        else:
            yield replace(variant, name="from-output", args=(variant.args[0], result, *variant.args[2:]))
