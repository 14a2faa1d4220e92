"""Makes side effects safe to schedule: writes to graph inputs, random draws, checks, and unknown ops.

Each runs once, on its own side of the boundary, in eager's order. Tokens say so to the solver.
"""

from dataclasses import replace

import torch

from .._graph import Graph, GraphVariant, Kind, Layout, Node, Ref, Value, runtime
from .._torch import private
from .._torch.ops import BATCH_NORMS, is_known, same_without_statistics
from .trace import Record

_RANDOM = "generator"
_NEED_NO_STATISTICS = BATCH_NORMS - {torch.ops.aten._native_batch_norm_legit.default}


class Effects:
    def __init__(self, written: set[int]) -> None:
        self._written = written
        self._last: dict[object, Value] = {}  # the latest token for each thing that has effects in order
        self._start: tuple[Value, ...] = ()
        self._snapshots: dict[Value, Value] = {}

    def order(self, node: Node, record: Record) -> list[Node]:
        """The node, tied into the order of effects, after any nodes that it now needs."""
        before: list[Node] = []
        touched = [ref.value for ref, _ in record.writes if ref.value.source is not None]
        for value in node.variants[0].reads:
            if value not in touched:
                before += self.snapshot(value, node.kind)
        node.variants = [
            variant.with_refs(lambda ref: ref if ref.value in touched else self._past(ref)) for variant in node.variants
        ]
        for value in touched:
            self._snapshots.pop(value, None)

        things: list[object] = list(touched)
        if _is_random(record):
            before.append(self._save_generator(node))
            things.append(_RANDOM)
        if not node.variants[0].outputs and not touched:
            things.append(node)
            node.once = True
        if record.op in _NEED_NO_STATISTICS and len(touched) == len(record.writes) > 0:
            # The outputs do not depend on the running statistics, so the op may run again without them.
            node.variants = [replace(v, args_again=(*v.args[:3], None, None, *v.args[5:])) for v in node.variants]
            x, weight, _, *statistics = (ref and ref.layout for ref in record.args[:5])
            node.kept = not same_without_statistics(x, weight, statistics)
        elif touched:
            node.once = True
        if things:
            self._chain(node, things)
        return [*before, node]

    def snapshot(self, value: Value, kind: Kind) -> list[Node]:
        """Readers of an input that changes get a copy, so that a recomputation sees what the first run saw."""
        if value.source not in self._written or value in self._snapshots:
            return []
        copy = self._snapshots[value] = Value(value.layout)
        node = Node(
            "snapshot", kind, [GraphVariant("default", runtime.copy, (value.whole, value.layout), returns=(copy,))]
        )
        node.once = True
        self._chain(node, [value])
        return [node]

    def end_forward(self, boundary: Node) -> None:
        self._start = (Value(None),)
        boundary.variants = [
            replace(v, waits_for=(*v.waits_for, *self.tokens()), token=self._start[0]) for v in boundary.variants
        ]
        self._last.clear()

    def tokens(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(self._last.values()))

    def _past(self, ref: Ref) -> Ref:
        return Ref(self._snapshots[ref.value], ref.layout) if ref.value.source in self._written else ref

    def _chain(self, node: Node, things: list[object]) -> None:
        token, earlier = Value(None), tuple(self._last[thing] for thing in things if thing in self._last)
        node.variants = [replace(variant, waits_for=earlier or self._start, token=token) for variant in node.variants]
        self._last.update(dict.fromkeys(things, token))

    def _save_generator(self, node: Node) -> Node:
        """The state is a value like any other: it counts until the op has run for the last time."""
        variant = node.variants[0]
        device = (variant.outputs[0] if variant.outputs else variant.reads[0]).whole.layout.device
        example = runtime.generator_state(device)
        state = Value(Layout.contiguous(tuple(example.shape), example.dtype, example.device))
        save = GraphVariant("default", runtime.generator_state, (device,), returns=(state,))
        saver = Node("generator_state", node.kind, [save], node.module, once=True)
        self._chain(saver, [_RANDOM])
        node.variants = [replace(variant, generator_state=state) for variant in node.variants]
        return saver


def is_unknown(node: Node) -> bool:
    function = node.variants[0].function
    return isinstance(function, private.OpOverload) and not is_known(function)


def order_unknown_ops(graph: Graph) -> None:
    """Such an op may draw, or have effects of its own. So it runs once, in eager's order among the ops that draw.

    Call this on a graph that has its names. The fingerprint stays, so that stored schedules do too.
    """
    last: Node | None = None
    for node in graph.nodes:
        variant, unknown = node.variants[0], is_unknown(node)
        if unknown and variant.token is None:
            token = Value(None, f"{node.name}.done")
            node.variants = [replace(each, token=token) for each in node.variants]
        draws = variant.generator_state is not None or variant.function is runtime.generator_state
        if unknown or draws or node is graph.boundary:
            if last is not None and (unknown or is_unknown(last)):
                node.follows = (last.variants[0].outputs[-1],)
            node.kept, last = node.kept or unknown, node


def may_draw(record: Record) -> bool:
    return _is_random(record) or not is_known(record.op)


def _is_random(record: Record) -> bool:
    if torch.Tag.nondeterministic_seeded not in record.op.tags:
        return False
    arguments = private.schema(record.op).arguments
    given = {a.name: a.default_value for a in arguments} | dict(
        zip((a.name for a in arguments), record.args, strict=False)
    )
    return (given | record.kwargs).get("dropout_p") != 0
