"""Keeps decisions that rounding could flip between forward and a recomputation.

An algorithm that rounds differently moves a number by an ulp, but it can move a top-k by a whole expert. Where a
recomputation could use another algorithm than the first run, such ops run once and their results are kept.
"""

from .. import _torch_private as private
from .._graph import Graph, Node, Value
from .._ops import PREDICATES

_JUMPS = PREDICATES | {
    "bernoulli", "binomial", "ceil", "fake_quantize_per_channel_affine", "fake_quantize_per_tensor_affine",
    "floor", "floor_divide", "fmod", "frac", "heaviside", "poisson", "remainder", "round", "sgn", "sign", "trunc",
}  # fmt: skip


def keep_decisions(graph: Graph, readers: dict[Value, list[Node]]) -> None:
    unsteady: set[Value] = set()
    for node in graph.nodes:
        call = node.calls[0]
        shaken = any(value in unsteady for value in call.inputs)
        if shaken and node.kind == "forward" and _decides(node, readers):
            node.once = True
        if not node.once and (shaken or not all(other.exact for other in node.calls)):
            unsteady.update(value for value in call.outputs if _is_continuous(value))


def _is_continuous(value: Value) -> bool:
    return value.layout is not None and (value.layout.dtype.is_floating_point or value.layout.dtype.is_complex)


def _decides(node: Node, readers: dict[Value, list[Node]]) -> bool:
    call = node.calls[0]
    name = private.op_name(call.function).strip("_") if call.function else ""
    if name in _JUMPS or call.kwargs.get("rounding_mode"):
        return True
    discrete = [v for v in call.outputs if v.layout and v.layout.numel and not _is_continuous(v)]
    if name == "native_dropout" or "max_pool" in name or "attention" in name or "batch_norm" in name:
        # Masks and seeds do not depend on the input, and a tie in a maximum changes the output by no more than
        # rounding does. Only a use of the indices themselves would jump.
        return "max_pool" in name and any(r.kind == "forward" for v in discrete for r in readers.get(v, ()))
    return bool(discrete)
