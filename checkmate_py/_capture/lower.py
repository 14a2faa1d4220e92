"""Turns a bound trace into a Graph: nodes in eager's order, around the boundary between forward and backward."""

from collections import Counter
from dataclasses import replace

import torch

from .._core.disk_cache import digest
from .._core.errors import CannotTrace
from .._graph import Gradient, Graph, GraphVariant, Kind, Node, Ref, Value, refs_in
from .._graph.sizes import Size
from .._torch import private
from .eager_variants import eager_variants
from .effects import Effects, is_unknown, order_unknown_ops
from .trace import Record, Trace


def lower(trace: Trace, inputs: list[torch.Tensor | None]) -> Graph:
    """`inputs` are the graph's inputs. Only their layouts are read."""
    effects = Effects(trace.written)
    tangents = [value for value in trace.tangents if value is not None]

    def nodes_for(records: list[Record], kind: Kind) -> list[Node]:
        nodes = []
        for record in records:
            name, origin = private.op_name(record.op).strip("_"), record.origin
            variants = eager_variants(record, set(tangents))
            node = Node(name, kind, variants, origin.module, line=origin.line, has_gradient=origin.has_gradient)
            nodes += effects.order(node, record)
        return nodes

    forward = nodes_for(trace.forward, "forward")
    read_in_backward = [ref.value for record in trace.backward for ref in refs_in((record.args, record.kwargs))]
    for value in read_in_backward:
        forward += effects.snapshot(value, "forward")
    handed = {ref.value: Value(ref.value.layout) for ref in trace.outputs if ref.value.source is None}
    forward += [_hand_over(value, output) for value, output in handed.items()]

    def as_output(ref: Ref) -> Ref:
        return Ref(handed.get(ref.value, ref.value), ref.layout)

    crossing = GraphVariant(
        "default", None, returns=tuple(tangents), waits_for=tuple(handed.values()), family="boundary"
    )
    boundary = Node("boundary", "boundary", [crossing], once=True)
    effects.end_forward(boundary)
    backward = nodes_for(trace.backward, "backward")
    for node in backward:
        node.variants = [variant.with_refs(as_output) for variant in node.variants]
    gradients = _own_gradients(trace, inputs, backward)

    graph = Graph(
        _device_of(forward, trace), [*forward, boundary, *backward], boundary,
        [as_output(ref) for ref in trace.outputs], trace.tangents, gradients, frozenset(trace.written),
    )  # fmt: skip
    _drop_unused(graph)
    _mark_once(graph)
    _name(graph)
    order_unknown_ops(graph)
    return graph


def _hand_over(value: Value, output: Value) -> Node:
    """The caller may change an output, so it is a value of its own: the original given up, or a copy of it."""
    copy = GraphVariant("copy", None, updates=((value, output),), family="boundary")
    return Node("output", "forward", [replace(copy, name="default", overwrites=value), copy], once=True)


def _own_gradients(trace: Trace, inputs: list[torch.Tensor | None], backward: list[Node]) -> list[Gradient]:
    """Autograd takes over a gradient that has its input's layout and a storage to itself, and copies any other.

    Those copies become nodes, so that the budget counts them.
    """
    unclaimed = {value for node in backward for value in node.variants[0].outputs}
    owned = []
    for gradient in trace.gradients:
        ref, leaf = gradient.ref, inputs[gradient.source]
        assert leaf is not None
        is_sized = any(type(size) is Size for size in ref.layout.size)  # and then so may its strides be
        stride = trace.input_layouts[gradient.source].stride if is_sized else leaf.stride()
        wanted = replace(ref.layout, stride=stride).dense()
        if ref.value in unclaimed and ref.covers and ref.layout.same_order(wanted):
            unclaimed.remove(ref.value)
        else:
            new = Value(wanted)
            copy = GraphVariant("default", torch.ops.aten.copy_.default, (new.whole, ref), updates=((None, new),))
            made_at = (at for at, node in enumerate(backward) if ref.value in node.variants[0].outputs)
            backward.insert(next(made_at, -1) + 1, Node("gradient", "backward", [copy]))
            ref = new.whole
        owned.append(replace(gradient, ref=ref))
    return owned


def _device_of(forward: list[Node], trace: Trace) -> torch.device:
    """Where the budget applies. Beside a GPU, the few scalars on the CPU are outside it."""
    values = [value for node in forward for value in node.variants[0].outputs] + [ref.value for ref in trace.outputs]
    devices = {value.layout.device for value in values if value.layout and value.layout.device.type != "cpu"}
    if len(devices) > 1:
        names = ", ".join(sorted(map(str, devices)))
        why = f"spans the devices {names}"
        raise CannotTrace(f"The model {why}. Call optimize on each device's submodule.", f"it {why}")
    return devices.pop() if devices else torch.device("cpu")


def _drop_unused(graph: Graph) -> None:
    needed, kept = set(graph.results), []
    for node in reversed(graph.nodes):
        variant = node.variants[0]
        if variant.token is not None or is_unknown(node) or needed.intersection(variant.outputs):
            needed.update(variant.inputs)
            kept.append(node)
    graph.nodes = kept[::-1]


def _mark_once(graph: Graph) -> None:
    """Whatever depends on an incoming gradient runs once, and so does whatever makes a new gradient."""
    flowing = set(graph.boundary.variants[0].outputs)
    gradients = {gradient.ref.value for gradient in graph.gradients}
    for node in graph.nodes:
        variant = node.variants[0]
        if flowing.intersection(variant.inputs):
            flowing.update(variant.outputs)
        node.once |= any(value in flowing or value in gradients for value in variant.outputs)


def _name(graph: Graph) -> None:
    """Names and the fingerprint come from the ops and their wiring, and not from sizes."""
    counts, wiring = Counter[str](), []
    for node in graph.nodes:
        counts[node.name] += 1
        node.name = f"{node.name}_{counts[node.name]}"
        variant = node.variants[0]
        for at, value in enumerate(variant.outputs):
            value.name = f"{node.name}.done" if value is variant.token else f"{node.name}.{at}" if at else node.name
        made = [(str(v.layout.dtype), v.layout.device.type == graph.device.type) for v in variant.outputs if v.layout]
        wiring.append((node.name, [value.name for value in variant.reads], made))
    graph.fingerprint = digest(wiring, sorted(value.name for value in graph.results))
