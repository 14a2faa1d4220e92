"""The backward of a piecewise linear activation, from its output or from its input. Both pick the same piece."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from .. import _torch_private as private
from .._graph import Call, Node, Ref
from .context import Context
from .registry import variants

aten = torch.ops.aten

FORWARD_OF: dict[Any, str] = {
    aten.threshold_backward.default: "relu",
    aten.leaky_relu_backward.default: "leaky_relu",
    aten.hardtanh_backward.default: "hardtanh",
}
_DEFAULTS = {"relu": (), "leaky_relu": (0.01,), "hardtanh": (-1, 1)}


def sides(node: Node, context: Context) -> tuple[Ref, Ref] | None:
    """The input and the output of the activation that `node` is the backward of, if either would do."""
    backward = node.calls[0]
    name, saved = FORWARD_OF[backward.function], backward.args[1]
    settings = tuple(backward.args[2 : 2 + len(_DEFAULTS[name])])
    if name == "relu" and backward.args[2] != 0:
        return None
    if name == "leaky_relu" and not settings[0] >= 0:
        return None
    # A bound that the dtype cannot hold is rounded in the output, which may then lie inside it.
    if name == "hardtanh" and any(torch.tensor(bound, dtype=saved.layout.dtype).item() != bound for bound in settings):
        return None
    for other in (context.maker.get(saved.value), *context.readers.get(saved.value, ())):
        call = other and other.kind == "forward" and next((c for c in other.calls if not c.updates), None)
        if call and isinstance(call.function, private.OpOverload) and private.op_name(call.function) == name:
            x, *given = call.args
            result = call.outputs[0].whole
            if (*given, *_DEFAULTS[name][len(given) :]) == settings and saved in (x, result):
                return x, result
    return None


@variants("output-activated", *FORWARD_OF)
def activation_from_either_side(node: Node, context: Context) -> Iterator[Call]:
    call = node.calls[0]
    if found := sides(node, context):
        x, result = found
        if call.args[1] == result:
            if x.value.source is None:
                yield replace(call, name="from-input", args=(call.args[0], x, *call.args[2:]), family="input-activated")
        else:
            yield replace(call, name="from-output", args=(call.args[0], result, *call.args[2:]))
