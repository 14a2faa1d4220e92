"""Pointwise ops that write over one of their inputs. The kernels are the same, so the bits are too."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from .._graph import GraphVariant, Node, Ref, Value
from .._torch import private
from .._torch.ops import is_pointwise, out_name, twin_of
from .context import Context
from .registry import provides


@provides("in-place")
def pointwise_in_place(node: Node, context: Context) -> Iterator[GraphVariant]:
    for variant in list(node.variants):
        taken = {other.overwrites for other in node.variants} if variant.name == "default" else set()
        yield from _in_place_variants(variant, taken, context)


def _in_place_variants(variant: GraphVariant, taken: set[Value | None], context: Context) -> Iterator[GraphVariant]:
    op: Any = variant.function
    if (
        not isinstance(op, private.OpOverload)
        or variant.updates
        or len(variant.returns) != 1
        or variant.token is not None
    ):
        return
    name, (output,) = private.op_name(op), variant.returns
    if output is None or op.namespace != "aten" or not is_pointwise(op):
        return
    for position, ref in enumerate(variant.args):
        if not isinstance(ref, Ref) or ref.value in taken or not context.can_overwrite(ref, output, variant):
            continue
        writing = variant.with_refs(lambda other, old=ref: output.whole if other == old else other)  # type: ignore[misc]
        if position == 0 and (twin := twin_of(op, f"{name}_")) is not None:
            writing = replace(writing, function=twin)
        elif (twin := twin_of(op, name, out=True)) is not None and torch.Tag.generated not in twin.tags:
            writing = replace(writing, function=twin, kwargs={**variant.kwargs, out_name(twin): output.whole})
        else:
            continue
        taken.add(ref.value)
        label = f"{variant.name}-in-place{f'-{position}' if position else ''}".removeprefix("default-")
        yield replace(writing, name=label, returns=(), updates=((ref.value, output),), overwrites=ref.value)
