"""Pointwise ops that write over one of their inputs. The kernels are the same, so the bits are too."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from .. import _torch_private as private
from .._graph import Call, Node, Ref, Value
from .._ops import is_pointwise, out_name, twin_of
from .context import Context
from .registry import variants


@variants("in-place")
def pointwise_in_place(node: Node, context: Context) -> Iterator[Call]:
    for call in list(node.calls):
        taken = {other.overwrites for other in node.calls} if call.name == "default" else set()
        yield from _in_place_forms(call, taken, context)


def _in_place_forms(call: Call, taken: set[Value | None], context: Context) -> Iterator[Call]:
    op: Any = call.function
    if not isinstance(op, private.OpOverload) or call.updates or len(call.returns) != 1 or call.token is not None:
        return
    name, (output,) = private.op_name(op), call.returns
    if output is None or op.namespace != "aten" or not is_pointwise(op):
        return
    for position, ref in enumerate(call.args):
        if not isinstance(ref, Ref) or ref.value in taken or not context.can_overwrite(ref, output, call):
            continue
        writing = call.with_refs(lambda other, old=ref: output.whole if other == old else other)  # type: ignore[misc]
        if position == 0 and (twin := twin_of(op, f"{name}_")) is not None:
            writing = replace(writing, function=twin)
        elif (twin := twin_of(op, name, out=True)) is not None and torch.Tag.generated not in twin.tags:
            writing = replace(writing, function=twin, kwargs={**call.kwargs, out_name(twin): output.whole})
        else:
            continue
        taken.add(ref.value)
        label = f"{call.name}-in-place{f'-{position}' if position else ''}".removeprefix("default-")
        yield replace(writing, name=label, returns=(), updates=((ref.value, output),), overwrites=ref.value)
