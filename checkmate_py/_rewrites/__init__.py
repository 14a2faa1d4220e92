"""Changes to many ops at once, which a solver's small moves would not find.

A rewrite makes another graph for the same step. It applies at *sites*, which are names of nodes, so a schedule can
record it as plain data and it can be applied again at another shape.
"""

from collections.abc import Mapping, Sequence

from .._core.errors import CheckmateError, brief
from .._graph import Graph
from . import fusion, layout, slicing
from .fusion import FUSE
from .slicing import LOSS_HEAD, ROW_SLICES

Rewrites = Mapping[str, Sequence[str]]
"""The sites of each rewrite that is applied."""

FOLD = "fold"  # made at capture, as another graph. Its one site is "all"
RELEASE = "release"  # applied last, to the graph with its variants. Its one site is "all"
LAYOUT = "layout"
SLICES = (LOSS_HEAD, ROW_SLICES)
# In the order that they are applied.
_REWRITES = {LOSS_HEAD: slicing.apply, ROW_SLICES: slicing.apply, LAYOUT: layout.apply, FUSE: fusion.apply}


def is_sliced(rewrites: Rewrites) -> bool:
    return any(name in rewrites for name in SLICES)


def rewrite(graph: Graph, rewrites: Rewrites) -> Graph:
    """A site that does not apply at this shape is left as it is."""
    for name in rewrites.keys() - {FOLD, RELEASE, *_REWRITES}:
        raise CheckmateError(f"The schedule uses the rewrite {brief(name)}, which this release lacks. Upgrade it.")
    for name, apply in _REWRITES.items():
        if rewrites.get(name):
            graph = apply(graph, set(rewrites[name]))
    return graph
