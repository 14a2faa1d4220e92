"""The backward of pooling and padding, without holding the input that it takes only for its shape."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._graph import GraphVariant, Layout, Node
from .._graph.runtime import blank
from .._torch import private
from .._torch.ops import twin_of
from .context import Context
from .registry import provides

aten = torch.ops.aten

_BATCHED_DIMS: dict[Any, int] = {
    aten.max_pool2d_with_indices_backward.default: 4,
    aten.max_pool3d_with_indices_backward.default: 5,
    aten.adaptive_max_pool2d_backward.default: 4,
    aten.adaptive_max_pool3d_backward.default: 5,
}


@provides(
    "shape-only",
    *_BATCHED_DIMS,
    aten.avg_pool2d_backward.default,
    aten.avg_pool3d_backward.default,
    aten._adaptive_avg_pool2d_backward.default,
    aten._adaptive_avg_pool3d_backward.default,
    *(getattr(aten, f"{kind}_pad{n}d_backward").default for kind in ("reflection", "replication") for n in (1, 2, 3)),
    any_dtype=True,
)
def pooling_without_input(node: Node, context: Context) -> Iterator[GraphVariant]:
    variant = node.variants[0]
    grad, x, *rest = variant.args
    if x.value.source is not None:
        return
    (output,), into = variant.outputs, twin_of(variant.function, private.op_name(variant.function), out=True)
    last = _BATCHED_DIMS.get(variant.function) == len(x.layout.size) and x.layout.channels_last
    if into and output.layout == last and x.layout.is_channels_last and not x.layout.is_contiguous:
        args, kwargs = (grad, output.whole, *rest), {"grad_input": output.whole}  # its own stand-in
        yield GraphVariant("shape-only", into, args, kwargs, updates=((None, output),))
    else:
        yield replace(
            variant, name="shape-only", function=with_stand_in, args=(variant.function, grad, x.layout, *rest)
        )


def with_stand_in(backward: Any, grad: Tensor, layout: Layout, *rest: Any) -> Tensor:
    """Kernels choose a memory format by the input's strides, so only a contiguous input can shrink to one element."""
    is_plain = layout.is_contiguous and not (layout.is_channels_last and layout.stride == layout.channels_last.stride)
    stand_in = grad.new_empty(()).expand(layout.size) if is_plain else blank(layout)
    return backward(grad, stand_in, *rest)
