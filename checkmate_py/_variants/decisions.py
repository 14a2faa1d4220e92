"""Keeps decisions that rounding could flip between forward and a recomputation.

An algorithm that rounds differently moves a number by an ulp, but it can move a top-k by a whole expert. Where a
recomputation could round otherwise than the first run, by another algorithm or by adding in another order, such
ops run once and their results are kept. So does an op whose backward looks for its result among its inputs.
"""

from collections.abc import Iterator

import torch

from .._graph import Graph, GraphVariant, Node, Value
from .._torch import private
from .._torch.ops import PREDICATES
from .context import Context

JUMPS = PREDICATES | {
    "bernoulli", "binomial", "ceil", "fake_quantize_per_channel_affine", "fake_quantize_per_tensor_affine",
    "floor", "floor_divide", "fmod", "frac", "heaviside", "poisson", "remainder", "round", "sgn", "sign", "trunc",
}  # fmt: skip
# Threads add into one place, or race to write it. Which of these have an ordered kernel depends on the device, the
# release and the layouts, so none is relied on.
_UNORDERED = {
    "bincount", "embedding_bag", "histc", "index_add", "index_copy", "index_put", "index_put_impl", "index_reduce",
    "max_unpool2d", "max_unpool3d", "put", "scatter", "scatter_add", "scatter_reduce", "segment_reduce",
    "unsafe_index_put", "unsafe_masked_index_put_accumulate",
}  # fmt: skip
_UNORDERED_ON_GPU = {"cumprod", "cumsum", "logcumsumexp"}
_MAX_POOLS = {
    "adaptive_max_pool2d", "adaptive_max_pool3d", "fractional_max_pool2d", "fractional_max_pool3d",
    "max_pool2d_with_indices", "max_pool3d_with_indices",
}  # fmt: skip
_MATCHING = {"eq", "ne", "cdist_backward", "pdist_backward", "segment_reduce_backward"}


def keep_decisions(graph: Graph, context: Context) -> None:
    unsteady: set[Value] = set()
    for node in graph.nodes:
        variant = node.variants[0]
        shaken = any(value in unsteady for value in variant.inputs)
        if shaken and node.kind == "forward" and decides(node, context.readers):
            node.once = True
        if not node.once and (shaken or not _repeats(variant) or not all(other.exact for other in node.variants)):
            unsteady.update(value for value in variant.outputs if _is_continuous(value))
        if node.kind == "backward" and _name(variant) in _MATCHING:
            _keep_searched(_from_forward(node, context), unsteady, context)


def _originals(node: Node, context: Context) -> Iterator[Value]:
    """What the node reads or, for an output or a copy in another layout, what that was made from."""
    for value in node.variants[0].inputs:
        maker = context.maker[value]
        is_copy = maker.kind != "boundary" and maker.variants[0].family in ("boundary", "layout")
        yield from _originals(maker, context) if is_copy else (value,)


def _from_forward(node: Node, context: Context) -> set[Value]:
    """The values of forward that a node of backward reads, itself or through others that need no gradient."""
    found, pending, seen = set[Value](), [node], {node}
    while pending:
        for value in _originals(pending.pop(), context):
            maker = context.maker[value]
            if maker.kind == "forward":
                found.add(value)
            elif maker not in seen and not maker.once:
                seen.add(maker)
                pending.append(maker)
    return found


def _keep_searched(compared: set[Value], unsteady: set[Value], context: Context) -> None:
    """`amax`'s backward finds no element equal to the maximum, if that came from another run of its input."""
    for result in compared:
        for value in compared.intersection(_originals(context.maker[result], context), unsteady):
            context.maker[value].kept = True


def _name(variant: GraphVariant) -> str:
    return private.op_name(variant.function).strip("_") if variant.function else ""


def _repeats(variant: GraphVariant) -> bool:
    """Whether a second run gives the same bits. That is not known of an op from outside PyTorch."""
    op = variant.function
    if not isinstance(op, private.OpOverload):
        return True
    name = private.op_name(op).strip("_").removesuffix("_forward_only")
    if op.namespace != "aten" or name in _UNORDERED or torch.Tag.nondeterministic_bitwise in op.tags:
        return False
    on_gpu = any(value.layout and value.layout.device.type != "cpu" for value in variant.outputs)
    transposed = name == "convolution" and variant.args[6]  # cuDNN computes it as a gradient, with atomics
    return not (on_gpu and (name in _UNORDERED_ON_GPU or transposed))


def _is_continuous(value: Value) -> bool:
    return value.layout is not None and not value.is_discrete


def decides(node: Node, readers: dict[Value, list[Node]]) -> bool:
    """Whether an ulp in what it reads can change its result by much more."""
    variant = node.variants[0]
    name = _name(variant)
    if name in JUMPS or variant.kwargs.get("rounding_mode"):
        return True
    discrete = [v for v in variant.outputs if v.layout and v.layout.numel and not _is_continuous(v)]
    if name == "native_dropout" or name in _MAX_POOLS or "attention" in name or "batch_norm" in name:
        # Masks and seeds do not depend on the input, and a tie in a maximum changes the output by no more than
        # rounding does. Only a use of the indices themselves would jump.
        return name in _MAX_POOLS and any(r.kind == "forward" for v in discrete for r in readers.get(v, ()))
    return bool(discrete)
