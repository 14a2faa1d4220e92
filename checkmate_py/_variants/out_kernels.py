"""Has variants use their `out=` kernels, so that an arena can give them their buffers.

Only kernels that truly write into `out` qualify. The forms that PyTorch generates, convolution's among them,
allocate a result and copy it.
"""

from dataclasses import replace
from typing import Any

import torch

from .._graph import Graph, GraphVariant
from .._torch import private
from .._torch.ops import is_pointwise, out_name, twin_of

_WRITE_INTO_OUT = {
    "mm", "addmm", "bmm", "baddbmm", "cat", "_softmax", "_log_softmax", "_softmax_backward_data",
    "_log_softmax_backward_data", "nll_loss_backward", "max_pool2d_with_indices_backward", "avg_pool2d",
}  # fmt: skip


def use_out_kernels(graph: Graph) -> None:
    for node in graph.nodes:
        if node is not graph.boundary:
            node.variants = [_with_out(variant) for variant in node.variants]


def _with_out(variant: GraphVariant) -> GraphVariant:
    op: Any = variant.function
    if not isinstance(op, private.OpOverload) or op.namespace != "aten" or variant.updates or variant.token:
        return variant
    name = private.op_name(op)
    twin = twin_of(op, name, out=True) if is_pointwise(op) or name in _WRITE_INTO_OUT else None
    if twin is None or torch.Tag.generated in twin.tags or len(variant.returns) != 1 or variant.returns[0] is None:
        return variant
    (output,) = variant.outputs
    kwargs = {**variant.kwargs, out_name(twin): output.whole}
    return replace(variant, function=twin, kwargs=kwargs, returns=(), updates=((None, output),))
