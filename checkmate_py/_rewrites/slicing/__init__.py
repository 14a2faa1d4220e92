"""Runs a stretch of ops that treat each row by itself in slices of the rows, so that its wide values are never whole.

There are two rewrites, as they are chosen apart. A *head* ends in a loss, and costs little or nothing in slices. Any
other region, such as an MLP, is computed again in backward.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from ..._graph import Graph, Node
from ..order import in_order
from .nodes import LOSS_HEAD, ROW_SLICES, Sliced
from .recipes import slice_bytes
from .region import Finder

__all__ = ["LOSS_HEAD", "ROW_SLICES", "apply", "runs_in_slices", "slice_bytes", "worthwhile"]

_LEAST_ROWS = 16
_LEAST_BYTES = {LOSS_HEAD: 0, ROW_SLICES: 2**20}


def worthwhile(graph: Graph) -> dict[str, list[str]]:
    """Each rewrite's sites: the regions whose wide values are among the largest, and more than what goes in and out."""
    forward = (node for node in graph.nodes if node.kind == "forward")
    largest = max((value.nbytes for node in forward for value in node.variants[0].outputs), default=0)
    found = [
        sliced
        for sliced in _regions(graph)
        if sliced.region.rows >= _LEAST_ROWS
        and sliced.region.wide_bytes >= max(largest / 4, _LEAST_BYTES[sliced.family])
        and not sliced.may_differ
        and _saves_memory(sliced)
    ]
    sites: dict[str, list[str]] = {}
    for sliced in _replaced(graph, found)[1]:
        sites.setdefault(sliced.family, []).append(sliced.region.site)
    return sites


def apply(graph: Graph, sites: Collection[str]) -> Graph:
    return replace(graph, nodes=_replaced(graph, _regions_at(graph, sites))[0])


def runs_in_slices(graph: Graph, sites: Collection[str]) -> Counter[str]:
    """How often the slices at these sites do the work of each op that they replace, by its name."""
    chosen = _regions_at(graph, sites)
    return Counter(part.node.name for each in chosen for part in (*each.region.parts.values(), *each.repeated))


def _regions_at(graph: Graph, sites: Collection[str]) -> list[Sliced]:
    return [each for each in _regions(graph) if each.region.site in sites]


def _regions(graph: Graph) -> Iterator[Sliced]:
    finder, taken = Finder(graph), set[Node]()
    for node in graph.nodes:
        for takes_teachers in (True, False):
            region = None if node in taken else finder.region_from(node, takes_teachers)
            if region and taken.isdisjoint(region.parts) and (sliced := Sliced(region, finder)).nodes:
                taken.update(region.parts)
                yield sliced


def _saves_memory(sliced: Sliced) -> bool:
    """Eager holds the weights' gradients too."""
    region = sliced.region
    made = (r for node, part in region.parts.items() for r in part.made if r.role != "sum" or node.kind == "forward")
    return all(r.ref.value in region.wide or 2 * r.ref.value.nbytes <= region.wide_bytes for r in made)


def _replaced(graph: Graph, regions: Sequence[Sliced]) -> tuple[list[Node], Sequence[Sliced]]:
    """The new nodes, and the regions in them. Of two regions that would wait for each other, the later is left out."""

    def nodes_with(chosen: Sequence[Sliced]) -> list[Node] | None:
        replacing: dict[Node, list[Node]] = {node: [] for sliced in chosen for node in sliced.region.parts}
        for sliced in chosen:
            places = {node.kind: node for node in reversed(sliced.region.parts)}
            for node in sliced.nodes:
                replacing[places[node.kind]].append(node)
        return in_order(graph, replacing) if chosen else graph.nodes

    if (nodes := nodes_with(regions)) is not None:
        return nodes, regions
    nodes, taken = graph.nodes, list[Sliced]()
    for sliced in regions:
        if (found := nodes_with([*taken, sliced])) is not None:
            nodes, taken = found, [*taken, sliced]
    return nodes, taken
