"""For the ops whose workspace depends on values: the values that make it largest, which any later step may bring."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._graph import GraphVariant, Ref, Value, refs_in, runtime
from .._torch import private

_MASKS = (torch.bool, torch.uint8)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_INDEXED_WRITES = {"index_put", "index_put_impl", "unsafe_index_put"}
_MOST_DOUBLINGS = 18  # of a matrix's norm. For each that occurs, the exponential holds one more copy of the batch
_MAXIMUM = 2  # of a bag's embeddings


def worst_cases(variant: GraphVariant, known: Mapping[Value, Tensor]) -> Iterator[dict[Value, Tensor]]:
    """Each case replaces some of `known`. One that the op cannot take raises on the host, and trips no assert."""
    op, args = variant.function, variant.args
    if not isinstance(op, private.OpOverload):
        return
    name = private.op_name(op).strip("_")
    if op.namespace != "aten":
        masks = [ref for ref in variant.refs if ref.layout.dtype == torch.bool and ref.layout.device.type == "cpu"]
        yield from _masks(masks, {0, *(ref.layout.numel for ref in masks)})
    elif name in _INDEXED_WRITES:  # the masks must select equally many, and as many as any indices beside them
        indices = list(refs_in(args[1]))
        yield from _masks([r for r in indices if r.layout.dtype in _MASKS], {r.layout.numel for r in indices})
    elif name == "masked_scatter_backward":  # no more can be selected than the source has
        copies = max(args[0].layout.numel // max(args[1].layout.numel, 1), 1)
        yield from _masks([args[1]], {0, math.prod(args[2]) // copies})
    elif name == "nonzero_static":
        yield _filled({args[0]: 1})
    elif name == "linalg_matrix_exp":
        yield {args[0].value: _doubling(args[0])}
    elif name == "isin":
        yield {ref.value: _distinct(ref.value) for ref in variant.refs}
    elif name == "embedding_bag_backward" and args[8] == _MAXIMUM:  # no bag is empty
        yield _filled({args[4]: 1, args[5]: 0})
    elif name == "grouped_mm" and len(args) > 2 and args[2] is not None:  # the first group has all the rows
        ends = known[args[2].value]
        yield _filled({args[2]: runtime.view(ends, args[2].layout)[-1]})


def _masks(masks: list[Ref], counts: set[int]) -> Iterator[dict[Value, Tensor]]:
    """The masks with so many of their elements true."""
    for count in sorted(counts) if masks else ():
        case = {ref.value: runtime.zeros(ref.value.whole.layout) for ref in masks}
        for ref in masks:
            if count >= ref.layout.numel:
                case[ref.value].fill_(1)
            elif count:
                wanted = torch.zeros(ref.layout.size, dtype=ref.layout.dtype, device=ref.layout.device)
                wanted.view(-1)[:count] = 1
                _write(case[ref.value], ref, wanted)
        yield case


def _filled(numbers: dict[Ref, Any]) -> dict[Value, Tensor]:
    return {ref.value: runtime.blank(ref.value.whole.layout).fill_(number) for ref, number in numbers.items()}


def _doubling(matrices: Ref) -> Tensor:
    """Each matrix has twice the norm of the one before, up to a limit."""
    layout, whole = matrices.layout, runtime.zeros(matrices.value.whole.layout)
    powers = torch.arange(math.prod(layout.size[:-2]), device=layout.device).clamp_(max=_MOST_DOUBLINGS)
    _write(whole, matrices, (2.0**powers).view(*layout.size[:-2], 1, 1).expand(layout.size))
    return whole


def _write(whole: Tensor, ref: Ref, wanted: Tensor) -> None:
    once = tuple(slice(None if step else 1) for step in ref.layout.stride)  # it may be expanded
    runtime.reinterpret(whole, ref.layout)[once].copy_(wanted[once])


def _distinct(value: Value) -> Tensor:
    """As many different bit patterns as fit."""
    layout = value.whole.layout
    flat = torch.arange(layout.nbytes // layout.dtype.itemsize, device=layout.device)
    return flat.to(_INTEGERS[layout.dtype.itemsize]).view(layout.dtype).as_strided(layout.size, layout.stride)
