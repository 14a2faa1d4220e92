"""Chooses, by measurement, which ops to fuse."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import networkx as nx

from .._core.errors import CheckmateError
from .._graph import Graph, Node
from .._measure.profile import CannotMeasure, Profiler, least_bytes, signature
from .._rewrites import fusion
from .._rewrites.fusion import FUSE, Fused, kernels
from .._rewrites.slicing import slice_bytes
from .._variants import with_variants

log = logging.getLogger("checkmate_py")

_LEAST_SHARE = 1 / 200  # of the bytes that a step moves. Compiling takes a second or two for each form
_SLACK, _SLACK_S = 1.05, 5e-5  # a kernel that is about as fast as its ops still saves their memory
_USUAL = {"", "in-place", "compiled", FUSE}

_Form = list[Fused]
"""Regions that share their kernels."""


def fusion_sites(graph: Graph, profiler: Profiler, without: Collection[str], is_tight: bool) -> list[str]:
    """The ops of the regions that matter, and whose kernels are no slower than those ops.

    A norm's own kernel is hard to beat. So a region that loses with one is tried again without it.
    """
    worthwhile_bytes, sites = _LEAST_SHARE * _moved_bytes(graph.nodes), set[str]()
    for family in _families(fusion.regions(graph)[1]):
        members = [node for form in family for node in _members(form)]
        if _moved_bytes(members) >= worthwhile_bytes:
            sites.update(node.name for node in members)
    scales = _Scales(graph, profiler, _USUAL.difference(without), is_tight)
    gains = scales.weigh(sites)
    if scales.failures and len(scales.failures) == sum(map(len, gains)):
        raise CheckmateError(f"Inductor compiles none of the kernels: {scales.failures[0]}.")
    losing = (form for family in gains for form, gain_s in family if gain_s < 0)
    if norms := {node.name for form in losing for node in _members(form) if "_norm" in node.name}:
        gains = scales.weigh(sites - norms)
    for reason in dict.fromkeys(scales.failures):
        log.warning("Some ops are not fused, as %s.", reason)
    winning = (family for family in gains if sum(gain_s for _, gain_s in family) > 0)
    return [node.name for family in winning for form, _ in family for node in _members(form)]


class _Scales:
    """If the budget `is_tight`, what a kernel of backward computes again would be computed again without it too."""

    def __init__(self, graph: Graph, profiler: Profiler, families: Collection[str], is_tight: bool) -> None:
        self._graph, self._profiler, self._families, self._is_tight = graph, profiler, families, is_tight
        self._plain = with_variants(graph, exact=False)
        self._nodes = {node.name: node for node in self._plain.nodes}
        self.failures: list[str] = []

    def weigh(self, sites: Collection[str]) -> list[list[tuple[_Form, float]]]:
        """The time that each form of each family saves."""
        fused, regions = fusion.regions(self._graph, sites)
        fusion.compile_kernels(fused)
        return [[(form, self._gain_s(fused, form)) for form in family] for family in _families(regions)]

    def _gain_s(self, fused: Graph, form: _Form) -> float:
        names = [node.name for region in form for node in (*region.members, *region.repeated * self._is_tight)]
        split_off = {f"{node.name}.statistics" for node in _members(form)}
        new = [*(region.node for region in form), *(node for node in fused.nodes if node.name in split_off)]
        before_s = sum(self._best_s(self._plain, self._nodes[name]) for name in names if name in self._nodes)
        try:
            return _SLACK * before_s + _SLACK_S * len(form) - sum(self._best_s(fused, node) for node in new)
        except CannotMeasure as failure:
            self.failures.append(failure.reason)
            return -float("inf")

    def _best_s(self, graph: Graph, node: Node) -> float:
        """One count of slices shows whether their kernels pay, and each would take a good part of a step."""
        usual = [v for v in node.variants if v.family in self._families and not (v.frugal or v.spare)]
        fitting = [v for v in node.variants if least_bytes(v) <= self._profiler.room_bytes]
        found = self._profiler.measure(graph, node, usual or fitting[:1])
        return min((each.time_s or 0.0 for each in found if each), default=1e6)


def _families(regions: Sequence[Fused]) -> list[list[_Form]]:
    """A form of backward goes with those whose ops it repeats, which would otherwise have to store their values."""
    forms: dict[str, _Form] = defaultdict(list)
    owners, sets = dict[Node, str](), nx.utils.UnionFind()
    for region in regions:
        variant = region.node.variants[0]
        stretch, *refs = variant.args
        is_kernel = variant.function is kernels.run
        name = kernels.form_of(stretch, [ref.layout for ref in refs]) if is_kernel else signature(variant)
        forms[name].append(region)
        owners.update(dict.fromkeys(region.members, name))
    for name, form in forms.items():
        sets.union(name, *(owners[node] for region in form for node in region.repeated if node in owners))
    families: dict[str, list[_Form]] = defaultdict(list)
    for name, form in forms.items():
        families[sets[name]].append(form)
    return list(families.values())


def _members(form: _Form) -> list[Node]:
    return [member for region in form for member in region.members]


def _moved_bytes(nodes: Iterable[Node]) -> int:
    variants = [node.variants[0] for node in nodes]
    return sum(slice_bytes(v, 1) + sum(value.nbytes for value in (*v.inputs, *v.outputs)) for v in variants)
