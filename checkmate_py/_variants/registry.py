"""The registry of variants, and the pass that applies it to a graph."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from .._graph import Call, Graph, Node
from .context import Context
from .copies import drop_saved_copies
from .decisions import keep_decisions
from .slice_sums import sum_slices_in_place

Provider = Callable[[Node, Context], Iterable[Call | Node]]
"""Yields further calls for the node, and optional nodes that make or remake values for them."""

Split = Callable[[Node], list[Node]]
"""Returns nodes that together do exactly what the node does."""


class Entry(NamedTuple):
    provider: Provider
    family: str
    ops: tuple[Any, ...]


PROVIDERS: dict[str, Entry] = {}
_SPLITS: dict[Any, Split] = {}


def variants(family: str, *ops: Any) -> Callable[[Provider], Provider]:
    """Register a provider for nodes of these ops, or for all nodes. That also enrols it in the shared test."""

    def register(provider: Provider) -> Provider:
        PROVIDERS[provider.__name__] = Entry(provider, family, ops)
        return provider

    return register


def splits(op: Any) -> Callable[[Split], Split]:
    def register(split: Split) -> Split:
        _SPLITS[op] = split
        return split

    return register


def split_nodes(graph: Graph) -> None:
    graph.nodes = [part for n in graph.nodes for part in _SPLITS.get(n.calls[0].function, lambda n: [n])(n)]


def with_variants(plain: Graph, exact: bool) -> Graph:
    """A copy with every variant. With `exact`, only calls that give eager's bits are added."""
    nodes = [node if node is plain.boundary else replace(node, calls=list(node.calls)) for node in plain.nodes]
    graph = replace(plain, nodes=nodes)
    drop_saved_copies(graph)
    if not exact:
        sum_slices_in_place(graph)
    context = Context.of(graph)

    # An optional node is listed right after the node that makes its input, which is where it first pays.
    following: dict[Node, list[Node]] = defaultdict(list)
    anchor = dict(context.maker)
    for node in graph.nodes:
        functions = [call.function for call in node.calls]
        for provider, family, ops in PROVIDERS.values():
            for offer in list(provider(node, context)) if not ops or any(op in functions for op in ops) else ():
                if isinstance(offer, Node):
                    offer.calls = [replace(call, family=family) for call in offer.calls]
                    after = anchor[offer.calls[0].inputs[0]]
                    following[after].append(offer)
                    context.offered.update((value.name, value) for value in offer.calls[0].outputs)
                    anchor.update({value: after for value in offer.calls[0].outputs if value not in anchor})
                elif offer.exact or not exact:
                    node.calls.append(replace(offer, family=offer.family or family))
    for node in graph.nodes:
        fine = [call for call in node.calls if not call.coarse]
        if len(fine) < len(node.calls) and any(set(call.outputs) == set(node.calls[0].outputs) for call in fine):
            node.calls = sorted(fine, key=lambda call: len(call.outputs) < len(node.calls[0].outputs))
    keep_decisions(graph, context.readers)
    graph.nodes = [part for node in graph.nodes for part in (node, *following[node])]
    return graph
