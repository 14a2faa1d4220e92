"""What a variant may know of the graph around its node."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch

from .._graph import Graph, GraphVariant, Layout, Node, Ref, Value

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_ORDINARY = FLOATS | {torch.bool, torch.uint8, torch.int32, torch.int64}


def is_ordinary(layout: Layout) -> bool:
    """Real numbers, masks or indices, which lie in memory as they are read."""
    return layout.dtype in _ORDINARY and not (layout.conj or layout.neg)


@dataclass(frozen=True)
class Context:
    maker: dict[Value, Node]
    readers: dict[Value, list[Node]]
    results: set[Value]
    offered: dict[str, Value] = field(default_factory=dict)  # what optional nodes make, by name

    @staticmethod
    def of(graph: Graph) -> "Context":
        context = Context({}, defaultdict(list), set(graph.results))
        for node in graph.nodes:
            context.maker.update(dict.fromkeys(node.variants[0].outputs, node))
            for value in node.variants[0].inputs:
                context.readers[value].append(node)
        return context

    def read_in_backward(self, value: Value) -> bool:
        return any(node.kind == "backward" for node in self.readers.get(value, ()))

    def can_overwrite(self, ref: Ref, output: Value, variant: GraphVariant) -> bool:
        """The output fits exactly where the input lies, and the variant sees that storage through no other layout."""
        wanted = output.whole.layout
        ours = ref.value.source is None and ref.value not in self.results
        return (
            ours
            and self.maker[ref.value].kind != "boundary"
            and ref.covers
            and ref.layout.numel > 1
            and (ref.layout.dtype, ref.layout.device) == (wanted.dtype, wanted.device)
            and ref.layout.same_order(wanted)
            and all(other == ref for other in variant.refs if other.value is ref.value)
        )
