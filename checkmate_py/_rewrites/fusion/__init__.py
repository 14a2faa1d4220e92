"""Makes stretches of pointwise ops, reductions and norms into single ops, whose kernels Inductor compiles.

The sites are the ops that may be fused. How they fall into groups follows from the graph.
"""

from collections.abc import Collection
from dataclasses import replace

import torch

from ..._core.errors import CheckmateError
from ..._core.problem import Step
from ..._graph import Graph, Node
from ..._torch.private_inductor import missing_compiler
from ..order import in_order
from . import kernels
from .nodes import FUSE, Fused, fused_nodes
from .slices import with_fused_slices
from .splits import split

__all__ = ["FUSE", "Fused", "apply", "check_compiler", "compile_kernels", "regions"]


def check_compiler(device: torch.device) -> None:
    if missing := missing_compiler(device):
        raise CheckmateError(f"Cannot fuse kernels, as {missing}. Or plan without `fuse=True`.")


def regions(graph: Graph, sites: Collection[str] | None = None) -> tuple[Graph, list[Fused]]:
    """The graph with these sites or all fused, and its new nodes."""
    graph = split(graph, sites)
    found = list(fused_nodes(graph, sites))
    sliced = ((with_fused_slices(node), node) for node in graph.nodes if sites is None or node.name in sites)
    found += [Fused(new, [old]) for new, old in sliced if new is not old]
    replacing: dict[Node, list[Node]] = {member: [] for each in found for member in each.members}
    found = [each for each in found if each.node.variants[0].outputs]
    replacing |= {each.members[-1]: [each.node] for each in found}
    nodes = in_order(graph, replacing)
    assert nodes is not None
    return replace(graph, nodes=nodes), found


def compile_kernels(graph: Graph, only: Collection[Step] | None = None) -> None:
    """Those of these steps, or all. A kernel that is not compiled ahead like this is at its first call."""
    found = ((n.name, v) for n in graph.nodes for v in n.variants if v.function is kernels.run)
    kernels.compile_all(
        (v.args[0], [ref.layout for ref in v.args[1:]], only is None or (name, v.name) in only) for name, v in found
    )


def apply(graph: Graph, sites: Collection[str]) -> Graph:
    check_compiler(graph.device)
    return regions(graph, sites)[0]
