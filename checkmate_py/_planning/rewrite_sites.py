"""Chooses, by measurement, which rewrites are worth giving to the solver."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from .._core.progress import phase
from .._graph import Graph, GraphVariant, Node, Value
from .._measure.profile import Profiler
from .._rewrites import LAYOUT, LOSS_HEAD, Rewrites, layout, rewrite, slicing
from .._torch import private
from .._torch.ops import is_pointwise
from .._variants import with_variants

_LAYOUT_WIN = 0.03  # for each op, and again for all together


def lean_rewrites(graph: Graph, without: Collection[str]) -> Rewrites:
    """For the least memory. No measured time decides it, so a refusal's smallest budget holds in any process."""
    return {name: sites for name, sites in slicing.worthwhile(graph).items() if name not in without}


def fast_rewrites(
    graph: Graph, profiler: Profiler, without: Collection[str], heads: Sequence[str], slack_s: float = 0
) -> list[Rewrites]:
    """The rewrites that are fastest with ample memory.

    If slicing these `heads` costs more than `slack_s`, a second set adds that.
    """
    lean = {LOSS_HEAD: heads} if heads else {}
    sites = [] if LAYOUT in without else _channels_last(graph, profiler, without)
    fast: Rewrites = {LAYOUT: sites} if sites else {}
    if not lean:
        return [fast]
    sliced = rewrite(graph, lean)
    pairs = ((graph, set(sliced.nodes)), (sliced, set(graph.nodes)))
    before, after = (
        sum(_best_s(profiler, g, n, [n.variants])[0] for n in g.nodes if n not in same) for g, same in pairs
    )
    return [{**lean, **fast}] if after <= before + slack_s else [fast, {**lean, **fast}]


def _best_s(profiler: Profiler, graph: Graph, node: Node, groups: list[list[GraphVariant]]) -> list[float]:
    """The least time in each group of variants. They are measured together, so that a slow spell favours none."""
    measured = iter(profiler.measure(graph, node, [variant for group in groups for variant in group]))
    found = [[next(measured) for _ in group] for group in groups]
    return [min((m.time_s or 0.0 for m in group if m), default=1e6) for group in found]


def _may_differ(node: Node) -> bool:
    """A pointwise op on whole tensors of one shape takes the same time in any layout."""
    variant = node.variants[0]
    alike = all(ref.covers and ref.layout.size == variant.outputs[0].whole.layout.size for ref in variant.refs)
    return not (alike and isinstance(variant.function, private.OpOverload) and is_pointwise(variant.function))


def _channels_last(graph: Graph, profiler: Profiler, without: Collection[str]) -> list[str]:
    names = layout.flexible(graph)
    if not any(name.startswith(("convolution", "max_pool")) for name in names):
        return []
    graphs = [with_variants(each, exact=False) for each in (graph, layout.apply(graph, set(names)))]
    both = [{node.name: node for node in each.nodes} for each in graphs]
    either = replace(graph, nodes=[*graphs[0].nodes, *graphs[1].nodes])  # in which indices can be made in both layouts
    families = {"", "in-place", "convolution", "compiled"}.difference(without)
    gain_s = dict.fromkeys(names, 0.0)
    total_s = 0.0
    compared = [name for name in names if all(name in nodes for nodes in both) and _may_differ(both[0][name])]
    with phase("Comparing layouts", len(compared), "ops") as shown:
        for name in compared:
            groups = [
                [v for v in nodes[name].variants if v.family in families and not (v.frugal or v.spare)]
                for nodes in both
            ]
            # Every step needs eager's own convolutions measured. Their other algorithms wait until that layout has won.
            groups[0] = [v for v in groups[0] if v.family != "convolution"]
            plain, last = _best_s(profiler, either, both[0][name], groups) if all(groups) else (0.0, 0.0)
            gain_s[name], total_s = plain - last * (1 + _LAYOUT_WIN), total_s + plain
            shown.update()

    rates: dict[int, float] = {}

    def copy_s(value: Value) -> float:
        """One value of about each size is timed."""
        if (size := value.nbytes.bit_length()) not in rates:
            plain, last = Value(value.layout), Value(value.whole.layout.channels_last)
            variants = [layout.conversion(plain, last), layout.conversion(last, plain)]
            times = _best_s(profiler, graph, Node("copy", "forward", variants), [[variant] for variant in variants])
            rates[size] = max(times) / max(value.nbytes, 1)
        return rates[size] * value.nbytes

    sites, saved_s = layout.best_sites(graph, gain_s, copy_s)
    return sites if saved_s > _LAYOUT_WIN * total_s else []
