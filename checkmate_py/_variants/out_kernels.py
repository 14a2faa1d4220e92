"""Has variants use their `out=` kernels, so that an arena can give them their buffers."""

from dataclasses import replace
from typing import Any

from .._graph import Graph, GraphVariant
from .._torch import private
from .._torch.ops import out_name
from .writing import is_listed, out_form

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
    twin = out_form(op) if is_listed(op) or private.op_name(op) in _WRITE_INTO_OUT else None
    if twin is None or len(variant.returns) != 1 or variant.returns[0] is None:
        return variant
    (output,) = variant.outputs
    kwargs = {**variant.kwargs, out_name(twin): output.whole}
    return replace(variant, function=twin, kwargs=kwargs, returns=(), updates=((None, output),))
