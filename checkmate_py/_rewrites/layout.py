"""Channels-last as an algorithm: chosen ops run on values in that layout, with a copy wherever the two meet.

Weights, outputs and gradients keep eager's layout, and so do random draws, which depend on it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import networkx as nx
import torch

from .._graph import Graph, GraphVariant, Layout, Node, Ref, Value, map_refs
from .._torch import private
from .._torch.ops import BATCH_NORMS, is_pointwise
from .._variants.context import is_ordinary

aten = torch.ops.aten

_RESAMPLING = {
    "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "adaptive_max_pool2d", "adaptive_max_pool3d", "avg_pool2d",
    "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices", "upsample_bicubic2d", "upsample_bilinear2d",
    "upsample_nearest2d", "upsample_nearest3d", "upsample_trilinear3d", "_upsample_bicubic2d_aa",
    "_upsample_bilinear2d_aa", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d",
}  # fmt: skip
# Ops that take any strides. Custom ops, and some of ATen's, assume the ones that they were traced with.
_ANY_STRIDES = {
    "convolution", "convolution_backward", "native_batch_norm_backward", "cat", "clone",
    "_to_copy", "constant_pad_nd", "mean", "sum",
}  # fmt: skip
# These want dense tensors, and leave notes for their backward that hold in one layout only.
_VENDOR_NORMS = {aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default}
_VENDOR_NORM_BACKWARDS = {aten.cudnn_batch_norm_backward.default, aten.miopen_batch_norm_backward.default}
_VECTOR_CHANNELS = 16  # float32 numbers in the widest register
_CONVERSION_WEIGHT = 1.5  # a copy also takes memory, and may be computed again


def _moves(value: Value) -> bool:
    layout = value.layout
    return layout is not None and len(layout.size) in (4, 5) and layout.is_contiguous and not layout.is_channels_last


def _box(ref: Ref) -> Layout | None:
    """The same elements in the value's channels-last twin, if the tensor is a slice of it."""
    base, own = ref.value.whole.layout, ref.layout
    if not _moves(ref.value) or own.dtype != base.dtype or own.conj or own.neg or len(own.size) != len(base.size):
        return None
    twin, rest, offset = base.channels_last, own.offset, 0
    for n, step, whole, base_step, twin_step in zip(
        own.size, own.stride, base.size, base.stride, twin.stride, strict=True
    ):
        first, rest = divmod(rest, base_step) if whole > 1 else (0, rest)
        if (n > 1 and step != base_step) or first + n > whole:
            return None
        offset += first * twin_step
    return replace(twin, size=own.size, offset=offset)


def _images(node: Node) -> tuple[set[Ref], set[Value]]:
    """What the node would read and make as channels-last."""
    variant = node.variants[0]
    if variant.function is aten.convolution.default:
        reads, makes = variant.args[:1], variant.returns
    elif variant.function is aten.convolution_backward.default:
        reads, makes = variant.args[:2], variant.returns[:1]
    else:
        reads, makes = tuple(r for v in node.variants for r in v.refs if r.value.source is None), variant.outputs
    return {ref for ref in reads if _box(ref)}, {value for value in makes if value and _moves(value)}


def _overruns(variant: GraphVariant) -> bool:
    """Channels-last, oneDNN writes past a buffer for the weight's gradient of a strided 1x1 kernel on few channels."""
    if variant.function is not aten.convolution_backward.default or not any(variant.returns[1:]):
        return False
    weight, stride = variant.args[2].layout, variant.args[4]
    is_strided_point = set(weight.size[2:]) == {1} and max(stride) > 1
    return weight.device.type == "cpu" and is_strided_point and weight.size[1] < _VECTOR_CHANNELS


def _is_flexible(node: Node) -> bool:
    variant = node.variants[0]
    if (
        not isinstance(variant.function, private.OpOverload)
        or variant.function.namespace != "aten"
        or variant.generator_state
        or _overruns(variant)
        or not all(is_ordinary(ref.layout) for ref in variant.refs)
    ):
        return False
    name, (reads, makes) = private.op_name(variant.function), _images(node)
    if variant.updates:  # only a whole tensor can be written in another layout
        written = [ref for ref in variant.refs if ref.value in variant.outputs]
        same = all(old is None or old.layout == new.layout for old, new in variant.updates)
        return is_pointwise(variant.function) and same and bool(makes) and all(r == r.value.whole for r in written)
    if variant.function in _VENDOR_NORMS | _VENDOR_NORM_BACKWARDS:
        box = _box(variant.args[0])
        return box is not None and box.is_channels_last
    if name.removesuffix("_backward") in _RESAMPLING:  # of a batch, so that dimension 1 is the channels
        return bool(reads or makes) and len(variant.args[0].layout.size) == (5 if "3d" in name else 4)
    known = name in _ANY_STRIDES or variant.function in BATCH_NORMS
    return bool(reads or makes) and (known or is_pointwise(variant.function))


def flexible(graph: Graph) -> list[str]:
    return [node.name for node in graph.nodes if _is_flexible(node)]


def _tied(graph: Graph) -> dict[str, str]:
    """For the backward of each of cuDNN's norms, its forward, whose layout it must share."""
    forwards = {n.variants[0].returns[1]: n.name for n in graph.nodes if n.variants[0].function in _VENDOR_NORMS}
    backwards = (node for node in graph.nodes if node.variants[0].function in _VENDOR_NORM_BACKWARDS)
    return {node.name: forwards[node.variants[0].args[5].value] for node in backwards}


def conversion(source: Value, target: Value) -> GraphVariant:
    return GraphVariant(
        "default", aten.copy_.default, (target.whole, source.whole), updates=((None, target),), family="layout"
    )


def apply(graph: Graph, sites: Collection[str]) -> Graph:
    nodes: list[Node] = []
    twins: dict[Value, Value] = {}
    makers: dict[Value, Node] = {}
    made: set[Value] = set()
    tied, gradients = _tied(graph), {gradient.ref.value for gradient in graph.gradients}

    def twin_of(value: Value) -> Value:
        name = f"{value.name or f'input_{len(twins)}'}.last"
        return twins.setdefault(value, Value(value.whole.layout.channels_last, name))

    def provide(wanted: Value, other: Value, reader: Node) -> None:
        if wanted not in made and wanted.source is None:
            maker = makers.get(other)
            once = bool(maker and maker.once and maker.kind != "forward")
            nodes.append(Node(f"{wanted.name}.copy", reader.kind, [conversion(other, wanted)], reader.module, once))
            made.add(wanted)

    for node in graph.nodes:
        outputs = node.variants[0].outputs
        if tied.get(node.name, node.name) in sites and _is_flexible(node):
            reads, makes = _images(node)
            olds = {old for old, new in node.variants[0].updates if old and new in makes}
            for value in node.variants[0].reads:
                if value in olds or any(ref.value is value for ref in reads):
                    provide(twin_of(value), value, node)
            node = replace(node, variants=[_relaid(variant, reads, makes | olds, twin_of) for variant in node.variants])
        for value in dict.fromkeys(value for variant in node.variants for value in variant.inputs if value in twins):
            provide(value, twins[value], node)
        nodes.append(node)
        made.update(node.variants[0].outputs)
        makers.update(dict.fromkeys(node.variants[0].outputs, node))
        for value in (value for value in outputs if value in gradients and value in twins):
            provide(value, twins[value], node)
    return replace(graph, nodes=nodes)


def _relaid(
    variant: GraphVariant, reads: set[Ref], values: set[Value], twin_of: Callable[[Value], Value]
) -> GraphVariant:
    def ref(old: Ref) -> Ref:
        box = _box(old) if old in reads or (old.value in values and old.value in variant.outputs) else None
        return old if box is None else Ref(twin_of(old.value), box)

    def value(old: Value | None) -> Value | None:
        return twin_of(old) if old and old in values else old

    kwargs = dict(map_refs(variant.kwargs, ref))
    if "memory_format" in kwargs and values:
        kwargs["memory_format"] = torch.preserve_format
    updates = tuple((value(old), value(new) or new) for old, new in variant.updates)
    returns, overwrites = tuple(map(value, variant.returns)), value(variant.overwrites)
    # On the CPU, the channels-last kernels of batch norm sum in single precision. So do group norm's, which stays out.
    coarse = variant.function in (aten.native_batch_norm.default, aten.native_batch_norm_backward.default)
    return replace(
        variant.with_refs(ref), coarse=coarse, kwargs=kwargs, returns=returns, updates=updates, overwrites=overwrites
    )


def best_sites(graph: Graph, gain_s: Mapping[str, float], copy_s: Callable[[Value], float]) -> tuple[list[str], float]:
    """The nodes to run channels-last, and the time that this saves after the copies: a minimum cut.

    `gain_s` has what each flexible node would save. The source's side of the cut keeps eager's layout.
    """
    users: dict[Value, set[str]] = defaultdict(set)
    gradients = {gradient.ref.value for gradient in graph.gradients}
    network = nx.DiGraph()
    network.add_nodes_from(["eager", "last"])
    for node in graph.nodes:
        reads, makes = _images(node) if node.name in gain_s else (set(), set())
        relaid = {ref.value for ref in reads} | makes | {old for old, new in node.variants[0].updates if new in makes}
        for value in (*node.variants[0].reads, *node.variants[0].outputs):
            users[value].add(node.name if value in relaid else "eager")
            if value.source is not None or value in gradients:
                users[value].add("eager")
    for name, gain in gain_s.items():
        network.add_edge(*((name, "last") if gain > 0 else ("eager", name)), capacity=round(abs(gain) * 1e9))
    for pair in _tied(graph).items():
        network.add_edges_from([pair, pair[::-1]])
    for value, names in users.items():
        if len(names) > 1:  # one copy serves them all: an edge without a capacity is never cut
            network.add_edge((value, "in"), (value, "out"), capacity=round(_CONVERSION_WEIGHT * copy_s(value) * 1e9))
            network.add_edges_from(edge for name in names for edge in ((name, (value, "in")), ((value, "out"), name)))
    cost, (_, last) = nx.minimum_cut(network, "eager", "last")
    return [name for name in gain_s if name in last], sum(max(gain, 0) for gain in gain_s.values()) - cost / 1e9
