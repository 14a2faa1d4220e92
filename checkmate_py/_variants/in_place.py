"""Pointwise ops that write over one of their inputs. The kernels are the same, so the bits are too."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .._graph import GraphVariant, Node, Ref, Value
from .._torch.ops import out_name
from .context import Context
from .registry import provides
from .writing import in_place_form, is_listed, out_form


@provides("in-place", any_dtype=True)
def pointwise_in_place(node: Node, context: Context) -> Iterator[GraphVariant]:
    for variant in list(node.variants):
        taken = {other.overwrites for other in node.variants} if variant.name == "default" else set()
        yield from _in_place_variants(variant, taken, context)


def _in_place_variants(variant: GraphVariant, taken: set[Value | None], context: Context) -> Iterator[GraphVariant]:
    op: Any = variant.function
    if not is_listed(op) or variant.updates or len(variant.outputs) != 1 or variant.token is not None:
        return
    (output,) = variant.outputs
    for position, ref in enumerate(variant.args):
        if not isinstance(ref, Ref) or ref.value in taken or not context.can_overwrite(ref, output, variant):
            continue
        writing = variant.with_refs(lambda other, old=ref: output.whole if other == old else other)  # type: ignore[misc]
        if position == 0 and (twin := in_place_form(op)) is not None:
            writing = replace(writing, function=twin)
        elif (twin := out_form(op)) is not None:
            writing = replace(writing, function=twin, kwargs={**variant.kwargs, out_name(twin): output.whole})
        else:
            continue
        taken.add(ref.value)
        label = f"{variant.name}-in-place{f'-{position}' if position else ''}".removeprefix("default-")
        # Over its input, a loop on complex numbers is compiled another way, and rounds otherwise.
        exact = variant.exact and not any(other.layout.dtype.is_complex for other in variant.refs)
        updates = ((ref.value, output),)
        yield replace(writing, name=label, returns=(), updates=updates, overwrites=ref.value, exact=exact)
