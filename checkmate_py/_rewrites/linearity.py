"""Which of a loss head's backward ops are linear in the loss's gradient. A hook or a custom Function need not be."""

from collections.abc import Mapping

import torch

from .._graph import Node, Value
from .._torch import private
from .parts import Operand, Part

aten = torch.ops.aten

# These are linear in their first argument, and the others must not depend on the gradient.
_IN_THE_FIRST = {
    "_log_softmax_backward_data", "_softmax_backward_data", "_to_copy", "clone", "div", "elu_backward", "gelu_backward",
    "hardsigmoid_backward", "hardswish_backward", "hardtanh_backward", "leaky_relu_backward", "logit_backward",
    "native_dropout_backward", "neg", "nll_loss_backward", "sigmoid_backward", "silu_backward", "softplus_backward",
    "sum", "tanh_backward", "threshold_backward",
}  # fmt: skip


def nonlinear(backward: list[Part], makers: Mapping[Value, Node]) -> list[Part]:
    return [part for part in backward if not _is_linear(part, makers)]


def _is_gradient(arg: object, makers: Mapping[Value, Node]) -> bool:
    """In backward, just what depends on an incoming gradient, or is an outgoing one, is made once."""
    maker = makers.get(arg.ref.value) if isinstance(arg, Operand) else None
    return maker is not None and maker.kind != "forward" and maker.once


def _is_linear(part: Part, makers: Mapping[Value, Node]) -> bool:
    name, has_gradient = private.op_name(part.function), [_is_gradient(arg, makers) for arg in part.args]
    if not any(has_gradient):  # a factor, such as a soft cap's derivative
        return part.result.role == "wide"
    if not part.result.ref.layout.dtype.is_floating_point or part.kwargs.get("rounding_mode"):
        return False
    if name in ("mul", "mm"):
        return sum(has_gradient) == 1
    if name in ("add", "sub", "masked_fill", "where"):
        condition = {"masked_fill": 1, "where": 0}.get(name)
        terms = [at for at in range(2 if condition is None else 3) if at != condition]
        picks = condition is not None and has_gradient[condition]
        return not picks and all(has_gradient[at] or _is_zero(part.args[at], makers) for at in terms)
    return name in _IN_THE_FIRST and not any(has_gradient[1:])


def _is_zero(arg: object, makers: Mapping[Value, Node]) -> bool:
    if not isinstance(arg, Operand):
        return arg == 0
    maker = makers.get(arg.ref.value)
    variant = maker.variants[0] if maker else None
    return variant is not None and variant.function is aten.scalar_tensor.default and variant.args[0] == 0
