"""Divides the ops that can be fused into groups, each of which can run at one point of the step."""

from collections import defaultdict
from collections.abc import Collection

import networkx as nx

from ..._graph import Graph, GraphVariant, Node, Ref, Value, refs_in
from ..._variants.context import Context, is_ordinary
from ..._variants.decisions import decides
from .. import views
from ..slicing.linearity import is_gradient
from .meanings import is_fusable

_SMALL_SHARE = 1 / 8  # of what an op reads: a result that small is a reduction's
_MOST_PIECES = 2  # each further piece of a value would be a loop of its own, and each count of them a kernel
_MOST_HELD = 3  # times its largest value is what a group may keep waiting, to run later as part of another


def fusable_variants(graph: Graph, context: Context, sites: Collection[str] | None) -> dict[Node, GraphVariant]:
    """The ops that have no effect and decide nothing, each as a function of its tensors."""
    found = {}
    for node in graph.nodes if sites is None else (node for node in graph.nodes if node.name in sites):
        variant = next((each for each in node.variants if not each.updates), None)
        if variant is None or variant.function is None or not is_fusable(variant.function, variant.kwargs):
            continue
        layouts = [ref.layout for ref in (*variant.refs, *(value.whole for value in variant.outputs if value.layout))]
        is_plain = all(is_ordinary(each) and each.device == graph.device and each.numel for each in layouts)
        has_effect = variant.token or variant.waits_for or any(refs_in(dict(variant.kwargs)))
        if is_plain and not has_effect and not (node.kind == "forward" and decides(node, context.readers)):
            found[node] = variant
    return {node: v for node, v in found.items() if all(value.whole.layout.is_dense for value in v.outputs)}


def can_view(ref: Ref) -> bool:
    return views.steps_to(ref.value.whole.layout, ref.layout) is not None


def is_reduced(value: Value, maker: GraphVariant) -> bool:
    return value.whole.layout.numel <= _SMALL_SHARE * max((ref.layout.numel for ref in maker.refs), default=0)


def groups_of(graph: Graph, context: Context, fusable: dict[Node, GraphVariant]) -> list[list[Node]]:
    """Every fusable op is in one. In forward, a group ends at a value that others read, so that can be kept alone."""
    ends: set[Value] = set()
    while True:
        grouping = _Grouping(graph, context, fusable, ends)
        shared = {
            value
            for node, variant in fusable.items()
            for value in variant.outputs
            if node.kind == "forward" and not is_reduced(value, variant) and grouping.is_read_on_both_sides(value)
        }
        if not shared:
            return grouping.groups()
        ends |= shared


def _size_of(node: Node) -> tuple[int, ...]:
    return node.variants[0].outputs[0].whole.layout.size


class _Grouping:
    """An op's level counts the ops before it that it cannot be fused with. Within a level, no path leaves a group."""

    def __init__(self, graph: Graph, context: Context, fusable: dict[Node, GraphVariant], ends: set[Value]) -> None:
        self._context, self._fusable, self._ends, self._sets = context, fusable, ends, nx.utils.UnionFind()
        levels: dict[Node, int] = {}
        sharing: dict[tuple[Ref, int], Node] = {}  # ops that read one gradient go together, and read it once
        for node in graph.nodes:
            links = [(context.maker[value], self._links(value, node)) for value in node.variants[0].inputs]
            levels[node] = max((levels[maker] + (not is_linked) for maker, is_linked in links), default=0)
            for maker in (maker for maker, is_linked in links if is_linked and levels[maker] == levels[node]):
                self._sets.union(maker, node)
            for ref in fusable[node].refs if node.kind == "backward" and node in fusable else ():
                if ref.covers and is_gradient(ref.value, context.maker) and ref.layout.size == _size_of(node):
                    self._sets.union(sharing.setdefault((ref, levels[node]), node), node)
        self._held: dict[Node, int] = defaultdict(int)
        for group in sorted(self.groups(), key=lambda group: -levels[group[0]]):
            self._delay(group)

    def groups(self) -> list[list[Node]]:
        found: dict[Node, list[Node]] = defaultdict(list)
        for node in self._fusable:
            found[self._sets[node]].append(node)
        return list(found.values())

    def is_read_on_both_sides(self, value: Value) -> bool:
        own = self._sets[self._context.maker[value]]
        sides = {self._sets[reader] is own for reader in self._context.readers[value] if reader.kind == "forward"}
        return len(sides) == 2

    def _links(self, value: Value, reader: Node) -> bool:
        maker = self._context.maker[value]
        if (
            maker not in self._fusable
            or reader not in self._fusable
            or maker.kind != reader.kind
            or value in self._ends
        ):
            return False
        refs = (ref for node in self._context.readers[value] for ref in node.variants[0].refs if ref.value is value)
        is_in_pieces = len({ref.layout for ref in refs if ref.layout.numel < value.whole.layout.numel}) > _MOST_PIECES
        return not is_in_pieces and all(can_view(ref) for ref in self._fusable[reader].refs if ref.value is value)

    def _delay(self, group: list[Node]) -> None:
        """Joins the group to a later one, if only that reads its results, and reads each element once."""
        context, kind = self._context, group[0].kind
        made = {value for node in group for value in node.variants[0].outputs}
        uses = [(v, node) for v in made for node in context.readers[v] if node not in group and node.kind == kind]
        later = {self._sets[reader] for _, reader in uses}
        if len(later) != 1 or made & context.results or not all(self._links(value, node) for value, node in uses):
            return
        if any(node.variants[0].outputs[0].whole.layout.numel > 4 * value.whole.layout.numel for value, node in uses):
            return
        read = {value for node in group for value in node.variants[0].inputs} - made
        held = self._held[self._sets[uses[0][1]]] + sum(
            value.nbytes for value in read if context.maker[value].kind == kind
        )
        if held <= _MOST_HELD * max(node.variants[0].outputs[0].nbytes for _, node in uses):
            self._sets.union(group[0], *later)
            self._held[self._sets[group[0]]] = held
