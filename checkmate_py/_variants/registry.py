"""The registry of variants, and the pass that applies it to a graph."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from .._graph import Graph, GraphVariant, Node
from .context import Context, is_ordinary
from .copies import drop_saved_copies
from .decisions import keep_decisions
from .slice_sums import sum_slices_in_place

Provider = Callable[[Node, Context], Iterable[GraphVariant | Node]]
"""Yields further variants for the node, and optional nodes that make or remake values for them."""

Split = Callable[[Node], list[Node]]
"""Returns nodes that together do exactly what the node does."""


class Entry(NamedTuple):
    provider: Provider
    family: str
    ops: tuple[Any, ...]
    any_dtype: bool

    def suits(self, node: Node) -> bool:
        """`any_dtype` is for a provider that computes nothing in its own way."""
        ours = not self.ops or any(variant.function in self.ops for variant in node.variants)
        return ours and (self.any_dtype or all(is_ordinary(ref.layout) for ref in node.variants[0].refs))


PROVIDERS: dict[str, Entry] = {}
_SPLITS: dict[Any, Split] = {}


def provides(family: str, *ops: Any, any_dtype: bool = False) -> Callable[[Provider], Provider]:
    """Register a provider for nodes of these ops, or for all nodes. That also enrols it in the shared test."""

    def register(provider: Provider) -> Provider:
        PROVIDERS[provider.__name__] = Entry(provider, family, ops, any_dtype)
        return provider

    return register


def splits(op: Any) -> Callable[[Split], Split]:
    def register(split: Split) -> Split:
        _SPLITS[op] = split
        return split

    return register


def split_nodes(graph: Graph) -> None:
    graph.nodes = [part for n in graph.nodes for part in _SPLITS.get(n.variants[0].function, lambda n: [n])(n)]


def with_variants(plain: Graph, exact: bool) -> Graph:
    """A copy with every variant. With `exact`, only those that give eager's bits are added."""
    nodes = [node if node is plain.boundary else replace(node, variants=list(node.variants)) for node in plain.nodes]
    graph = replace(plain, nodes=nodes)
    drop_saved_copies(graph)
    if not exact:
        sum_slices_in_place(graph)
    context = Context.of(graph)

    # An optional node is listed right after the node that makes its input, which is where it first pays.
    following: dict[Node, list[Node]] = defaultdict(list)
    anchor = dict(context.maker)
    for node in graph.nodes:
        for provider, family, *_ in [entry for entry in PROVIDERS.values() if entry.suits(node)]:
            for offer in list(provider(node, context)):
                if isinstance(offer, Node):
                    offer.variants = [replace(variant, family=family) for variant in offer.variants]
                    after = anchor[offer.variants[0].inputs[0]]
                    following[after].append(offer)
                    context.offered.update((value.name, value) for value in offer.variants[0].outputs)
                    anchor.update({value: after for value in offer.variants[0].outputs if value not in anchor})
                elif offer.exact or not exact:
                    node.variants.append(replace(offer, family=offer.family or family))
    for node in graph.nodes:
        fine = [variant for variant in node.variants if not variant.coarse]
        if len(fine) < len(node.variants) and any(
            set(variant.outputs) == set(node.variants[0].outputs) for variant in fine
        ):
            node.variants = sorted(fine, key=lambda variant: len(variant.outputs) < len(node.variants[0].outputs))
    keep_decisions(graph, context)
    graph.nodes = [part for node in graph.nodes for part in (node, *following[node])]
    return graph
