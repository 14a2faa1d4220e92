"""Batch norm computed again from its saved statistics: one pass over the input instead of three."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._graph import Call, Node
from .._ops import BATCH_NORMS
from .registry import Context, variants


@variants("saved-statistics", *BATCH_NORMS)
def batch_norm_from_statistics(node: Node, context: Context) -> Iterator[Call]:
    call = node.calls[0]
    x, weight, bias, _, _, training = call.args[:6]
    output, mean, inverse_std = call.returns[:3]
    if not training or node.once or not (output and mean and inverse_std):
        return
    dtype = mean.whole.layout.dtype
    if any(ref is not None and ref.layout.dtype != dtype for ref in (weight, bias)):
        return
    # The CPU's kernel for contiguous tensors computes x * a + b from these same statistics, if they were not
    # rounded to be saved.
    on_cpu = x.layout.device.type == "cpu"
    exact = on_cpu and x.layout.is_contiguous and dtype == x.layout.dtype and dtype.itemsize >= 4
    args = (x, weight, bias, mean.whole, inverse_std.whole)
    yield Call("from-statistics", normalize, args, returns=(output,), exact=exact)


def normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_std: Tensor) -> Tensor:
    scale = inverse_std if weight is None else inverse_std * weight
    return torch.native_batch_norm(x, scale, bias, mean, torch.ones_like(mean), False, 0.0, 0.0)[0]
