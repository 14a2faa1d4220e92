"""The pointwise ops that can write into a given tensor, also over an input, with the bits of their usual form."""

from typing import Any

import torch

from .._torch import private
from .._torch.ops import twin_of

aten = torch.ops.aten

# Each reads an element of every input before it writes that element, and has one kernel for all its forms.
NAMES = frozenset(
    """
    abs acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not
    bitwise_or bitwise_right_shift bitwise_xor ceil celu clamp clamp_max clamp_min copysign cos cosh deg2rad digamma div
    elu elu_backward eq erf erfc erfinv exp exp2 expm1 floor fmax fmin fmod frac gcd ge gelu gelu_backward gt hardshrink
    hardsigmoid hardsigmoid_backward hardswish hardtanh hardtanh_backward heaviside hypot i0 igamma igammac isneginf
    isposinf lcm ldexp le leaky_relu leaky_relu_backward lerp lgamma log log10 log1p log2 logaddexp logaddexp2
    logical_and logical_not logical_or logical_xor logit logit_backward lt masked_fill maximum minimum mish mul mvlgamma
    nan_to_num ne neg nextafter polygamma pow rad2deg reciprocal relu remainder round rsqrt sgn sigmoid sigmoid_backward
    sign signbit silu silu_backward sin sinc sinh softplus softplus_backward softshrink special_entr special_erfcx
    special_i0e special_i1 special_i1e special_log_ndtr special_ndtri special_xlog1py special_zeta sqrt sub tan tanh
    tanh_backward threshold threshold_backward trunc where xlogy
    """.split()  # noqa: SIM905
)


def is_listed(op: Any) -> bool:
    return isinstance(op, private.OpOverload) and op.namespace == "aten" and private.op_name(op) in NAMES


def in_place_form(op: Any) -> Any:
    """`mul_.Scalar` swaps its operands, and then rounds the number to half precision first. `mul_.Tensor` does not."""
    return aten.mul_.Tensor if op is aten.mul.Scalar else twin_of(op, f"{private.op_name(op)}_")


def out_form(op: Any) -> Any:
    """The forms that PyTorch generates, convolution's among them, allocate a result and copy it."""
    twin = twin_of(op, private.op_name(op), out=True)
    return None if twin is None or torch.Tag.generated in twin.tags else twin
