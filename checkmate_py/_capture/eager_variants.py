"""The variants that a recorded op has by itself, before any provider adds more."""

from dataclasses import replace
from typing import Any

import torch

from .._graph import GraphVariant, Ref, Value, refs_in
from .._torch import private
from .._torch.ops import PREDICATES, is_pointwise, twin_of
from .trace import Record

aten = torch.ops.aten

# Ops that read a tensor only for its shape, as the op and arguments that fill a blank tensor.
_FILLS: dict[str, tuple[Any, ...]] = {
    "empty_like": (None,),
    "new_empty": (None,),
    "new_empty_strided": (None,),
    "zeros_like": (aten.zero_.default,),
    "new_zeros": (aten.zero_.default,),
    "ones_like": (aten.fill_.Scalar, 1),
    "new_ones": (aten.fill_.Scalar, 1),
    "rand_like": (aten.uniform_.default,),
    "randn_like": (aten.normal_.default,),
}
# In-place ops that never read what was there.
_REPLACES_ALL = {"bernoulli_", "copy_", "exponential_", "fill_", "normal_", "random_", "uniform_", "zero_"}


def eager_variants(record: Record, protected: set[Value]) -> list[GraphVariant]:
    """Eager's own comes first. `protected` values belong to the caller, and are never overwritten."""
    name = private.op_name(record.op)
    if name in _FILLS or name in ("full_like", "new_full"):
        (new,) = record.returns
        assert new is not None
        function, *rest = _FILLS.get(name) or (aten.fill_.Scalar, record.args[-1])
        return [GraphVariant("default", function, (new.whole, *rest) if function else (), updates=((None, new),))]
    variant = GraphVariant("default", record.op, record.args, record.kwargs, record.returns)
    updates = {ref.value: new for ref, new in record.writes if ref.value.source is None}
    if not updates:
        return [variant]

    target, new = record.writes[0]
    alone = len(record.writes) == 1 and target.covers
    if alone:
        new.layout = target.layout
    writing = variant.with_refs(lambda ref: Ref(updates.get(ref.value, ref.value), ref.layout))
    if alone and name in _REPLACES_ALL and sum(ref.value is target.value for ref in variant.refs) == 1:
        return [replace(writing, updates=((None, new),))]
    copying = replace(writing, updates=tuple(updates.items()))
    if len(updates) > 1 or target.value in protected or target.value not in updates:
        return [copying]
    in_place = replace(copying, name="in-place", overwrites=target.value, family="in-place")
    if alone and (functional := _functional_twin(record, target)) is not None:
        return [in_place, replace(variant, function=functional, returns=(new,))]
    return [in_place, copying]


def _functional_twin(record: Record, target: Ref) -> Any:
    """`relu` for `relu_`, where it is sure to compute the same."""
    name = private.op_name(record.op)
    one_dtype = all(ref.layout.dtype in (target.layout.dtype, torch.bool) for ref in refs_in(record.args))
    if not is_pointwise(record.op) or not name.endswith("_") or not one_dtype:
        return None
    if record.op is aten.mul_.Scalar and target.layout.dtype not in (torch.float32, torch.float64):
        return None  # it swaps its operands, and so rounds the number first
    if target.layout.dtype.is_complex:
        return None  # a loop in place may be compiled without fused products
    return None if name[:-1] in PREDICATES else twin_of(record.op, name[:-1])
