"""Which of backward's ops are linear in the incoming gradient. A hook or a custom Function need not be."""

from collections.abc import Mapping

import torch

from ..._graph import Node, Ref, Value, refs_in
from ..._torch import private
from .parts import plain_variant

aten = torch.ops.aten

# These are linear in their first argument, and the others must not depend on the gradient.
_IN_THE_FIRST = {
    "_log_softmax_backward_data", "_softmax_backward_data", "_to_copy", "clone", "div", "elu_backward", "gelu_backward",
    "glu_backward", "hardsigmoid_backward", "hardswish_backward", "hardtanh_backward", "leaky_relu_backward",
    "logit_backward", "native_dropout_backward", "neg", "nll_loss_backward", "select_backward", "sigmoid_backward",
    "silu_backward", "slice_backward", "softplus_backward", "sum", "tanh_backward", "threshold_backward",
}  # fmt: skip
# These are linear in the arguments at these places together. Any other must not depend on the gradient.
_TERMS = {
    "add": (0, 1),
    "sub": (0, 1),
    "masked_fill": (0, 2),
    "where": (1, 2),
    "scatter_add": (0, 3),
    "scatter": (0, 3),
}


def is_gradient(value: Value, makers: Mapping[Value, Node]) -> bool:
    """In backward, just what depends on an incoming gradient, or is an outgoing one, is made once."""
    maker = makers.get(value)
    return maker is not None and maker.kind != "forward" and maker.once


def is_linear(node: Node, makers: Mapping[Value, Node]) -> bool:
    """A factor that reads no gradient, such as a soft cap's derivative, counts as linear."""
    if (variant := plain_variant(node)) is None:
        return False
    args, name = variant.args, private.op_name(variant.function)
    has_gradient = [any(is_gradient(ref.value, makers) for ref in refs_in(arg)) for arg in args]
    if variant.updates or not any(has_gradient):
        return not node.once
    if variant.outputs[0].is_discrete or variant.kwargs.get("rounding_mode") or variant.kwargs.get("reduce"):
        return False
    if name in ("mul", "mm", "bmm"):
        return sum(has_gradient) == 1
    if terms := _TERMS.get(name):
        others = (flag for at, flag in enumerate(has_gradient) if at not in terms)
        return not any(others) and all(has_gradient[at] or _is_zero(args[at], makers) for at in terms)
    return name in _IN_THE_FIRST and not any(has_gradient[1:])


def _is_zero(arg: object, makers: Mapping[Value, Node]) -> bool:
    if not isinstance(arg, Ref):
        return arg == 0
    maker = makers.get(arg.value)
    variant = plain_variant(maker) if maker else None
    is_scalar = variant is not None and variant.function is aten.scalar_tensor.default and variant.args[0] == 0
    return is_scalar or (variant is not None and variant.function is aten.zero_.default)
