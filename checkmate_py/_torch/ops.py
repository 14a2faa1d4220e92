"""Facts about ATen ops that both capture and the variants need."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from . import private
from .flags import Product

aten = torch.ops.aten

# These update the running statistics at positions 3 and 4 if position 5 is true. Not all their schemas say so.
BATCH_NORMS = {
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.default,
    aten.cudnn_batch_norm.default,
    aten.miopen_batch_norm.default,
}
# These return booleans, while their in-place forms keep the dtype.
PREDICATES = {"eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor", "logical_not"}
# Pointwise, though not tagged so in every supported release.
_UNTAGGED = {
    "elu", "elu_backward", "gelu", "gelu_backward", "hardsigmoid", "hardsigmoid_backward", "hardswish", "hardtanh",
    "hardtanh_backward", "leaky_relu", "leaky_relu_backward", "masked_fill", "mish", "silu", "silu_backward",
    "softplus", "softplus_backward", "threshold", "threshold_backward", "hardswish_backward",
}  # fmt: skip


def is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags or private.op_name(op).removesuffix("_") in _UNTAGGED


def is_known(op: Any) -> bool:
    """Whether its schema and tags tell all that it does. Any other op may draw, or have effects of its own."""
    return op.namespace in ("aten", "prims") or (op.namespace == "bitsandbytes" and not private.schema(op).is_mutable)


def same_without_statistics(x: Any, weight: Any, statistics: Sequence[Any]) -> bool:
    """Whether a batch norm in training gives the same bits without these running statistics. Tensors, or layouts.

    Strided ones choose another kernel. Without a weight, they decide the precision.
    """
    given = [each for each in statistics if each is not None]
    strides = (each.stride() if isinstance(each, torch.Tensor) else each.stride for each in given)
    return all(s == (1,) for s in strides) and (weight is not None or all(each.dtype == x.dtype for each in given))


def product_kind(op: Any) -> Product | None:
    """Which of the user's precision flags the op follows, if any."""
    name = private.op_name(op).removesuffix("_")
    return "conv" if "convolution" in name else "matmul" if name.endswith("mm") else None


@cache
def twin_of(op: Any, name: str, out: bool = False) -> Any:
    """The overload of the op called `name` that takes the same arguments, and also one `out` tensor if asked."""
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    wanted = [(argument.name, str(argument.type)) for argument in private.schema(op).arguments]
    for overload in [] if packet is None else (getattr(packet, key) for key in packet.overloads()):
        arguments = private.schema(overload).arguments
        given = [(argument.name, str(argument.type)) for argument in arguments if not argument.is_out]
        if given == wanted and len(arguments) - len(given) == out:
            return overload
    return None


def out_name(op: Any) -> str:
    return str(next(argument.name for argument in private.schema(op).arguments if argument.is_out))
