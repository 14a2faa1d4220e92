"""Which ops may go into a fused kernel, and what Inductor is given for them.

None of them looks anything up by an index. A bad one would end the process there, where eager raises an error.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._torch import private
from ..._torch.ops import is_pointwise
from ..._variants.decisions import JUMPS
from .. import views
from ..slicing import row_slices

aten = torch.ops.aten

_OTHER_OPS = frozenset(
    """
    cat clone full fused_rms_norm fused_rms_norm_backward log_softmax log_softmax_backward_data logsumexp mean
    native_batch_norm_backward native_dropout_backward native_group_norm native_group_norm_backward native_layer_norm
    native_layer_norm_backward safe_softmax scalar_tensor slice_backward softmax softmax_backward_data sum to_copy var
    var_mean
    """.split()  # noqa: SIM905
)
_ORDERS = {"ge", "gt", "le", "lt", "logical_and", "logical_not", "logical_or"}  # backward picks a piece with them
_MEAN = 1
_BLOCK_ROWS = 8
# A minimax fit of tanh(x) / x as a ratio of polynomials in x², highest power first. Past its range it exceeds one.
_TANH_ABOVE = (1.34198241e-08, 2.0661264e-05, 0.00349899616, 0.133839803, 1.0)
_TANH_BELOW = (7.80473024e-07, 0.000329103851, 0.0258902067, 0.467173018, 1.0)
_TANH_RANGE = 12.0


def scaled_mask(flags: Tensor, factor: float, dtype: torch.dtype) -> Tensor:
    return flags.to(dtype) * factor


def normalized(x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_std: Tensor) -> Tensor:
    """Batch norm from its statistics."""
    shape = (-1, *[1] * (x.ndim - 2))
    y = (x - mean.view(shape)) * (inverse_std if weight is None else inverse_std * weight).view(shape)
    return (y if bias is None else y + bias.view(shape)).to(x.dtype)


def _likelihood_backward(
    grad: Tensor, scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    each = (-grad / total if reduction == _MEAN else -grad).reshape(-1, 1)
    is_target = (torch.arange(scores.shape[1], device=scores.device) == target[:, None]) & (target != ignored)[:, None]
    return torch.where(is_target, each if weight is None else each * weight, 0)


def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    _, _, mean, inverse_std, is_training, *_ = rest
    if not is_training or not x.is_cpu or x.ndim < 4:
        return aten.native_batch_norm_backward.default(grad, x, weight, *rest)
    shape, others = (-1, *[1] * (x.ndim - 2)), [0, *range(2, x.ndim - 1)]
    wide = row_slices.wider(x.dtype)
    grad, centred, inverse_std = grad.to(wide), x.to(wide) - mean.view(shape), inverse_std.to(wide)
    total, moment = (each.sum(-1).sum(others) for each in (grad, grad * centred))  # see `_sum`
    count, gain = x.numel() // x.shape[1], inverse_std if weight is None else inverse_std * weight
    slope = moment * inverse_std * inverse_std / count
    result = (grad - (total / count).view(shape) - centred * slope.view(shape)) * gain.view(shape)
    dtype = mean.dtype if weight is None else weight.dtype
    return result.to(x.dtype), (moment * inverse_std).to(dtype), total.to(dtype)


def _sum(x: Tensor, dims: list[int] | None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    """On the CPU, Inductor goes down all rows for a few columns at a time, and finds none of them in the caches."""
    is_over_rows = x.ndim > 1 and sorted(dim % x.ndim for dim in dims or ()) == list(range(x.ndim - 1))
    if not (x.is_cpu and x.is_floating_point() and is_over_rows and x.numel() // x.shape[-1] % _BLOCK_ROWS == 0):
        return aten.sum.dim_IntList(x, dims, keepdim, dtype=dtype)
    total = x.reshape(-1, _BLOCK_ROWS, x.shape[-1]).sum(1, dtype=row_slices.wider(dtype or x.dtype)).sum(0)
    return total.to(dtype or x.dtype).view(*[1] * (x.ndim - 1) * keepdim, -1)


def _tanh(x: Tensor) -> Tensor:
    """On the CPU, Inductor calls a library for each vector. This is within 4e-7 of that, in a quarter of the time."""
    if not x.is_cpu or not x.is_floating_point() or x.dtype == torch.float64:
        return x.tanh()
    near = x.float().clamp(-_TANH_RANGE, _TANH_RANGE)
    square = near * near
    return (near * _polynomial(_TANH_ABOVE, square) / _polynomial(_TANH_BELOW, square)).clamp(-1, 1).to(x.dtype)


def _polynomial(terms: tuple[float, ...], x: Tensor) -> Tensor:
    total = terms[0] * x + terms[1]
    for term in terms[2:]:
        total = total * x + term
    return total


def in_order(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """A tensor of its own, whose dimensions lie in memory in this order."""
    laid_out = x.permute(order).clone(memory_format=torch.contiguous_format)
    return laid_out.permute([order.index(dim) for dim in range(len(order))])


_OWN = {scaled_mask, normalized, row_slices.cleared, row_slices.spread, *views.FUNCTIONS}
_MEANINGS: dict[Any, Any] = {
    aten.nll_loss_backward.default: _likelihood_backward,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.sum.dim_IntList: _sum,
    aten.tanh.default: _tanh,
}
_NUMBERS: dict[Any, tuple[int, ...]] = {
    views.reshape: (2,), views.narrow: (2, 3), views.expand: (1,), row_slices.spread: (2,), aten.full.default: (0,),
    aten.slice_backward.default: (1, 3, 4), aten.native_group_norm.default: (3, 4, 5),
    aten.native_group_norm_backward.default: (5, 6, 7), aten.native_layer_norm.default: (1,),
    aten.native_layer_norm_backward.default: (2,), scaled_mask: (1,),
}  # fmt: skip
_ARITHMETIC = {
    getattr(getattr(aten, name), kind) for name in ("add", "sub", "mul", "div") for kind in ("Tensor", "Scalar")
}


def is_fusable(function: Any, kwargs: Mapping[str, Any]) -> bool:
    if not isinstance(function, private.OpOverload):
        return function in _OWN
    name = private.op_name(function).strip("_")
    if function.namespace != "aten" or private.schema(function).is_mutable or kwargs.get("rounding_mode"):
        return False
    is_smooth = name not in JUMPS - _ORDERS and torch.Tag.nondeterministic_seeded not in function.tags
    return function in _MEANINGS or name in _OTHER_OPS or (is_pointwise(function) and is_smooth)


def meaning(function: Any) -> Any:
    """Arithmetic may get a tensor in place of a number that changes."""
    return function.overloadpacket if function in _ARITHMETIC else _MEANINGS.get(function, function)


def changing_args(function: Any) -> tuple[int, ...]:
    """The places of the numbers that may differ between shapes or layers, for which one kernel should do."""
    return (1,) if function in _ARITHMETIC else _NUMBERS.get(function, ())
