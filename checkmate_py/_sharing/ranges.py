"""When each buffer is in use, and an order of ops that keeps those times short."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import networkx as nx

from .._core.errors import CheckmateError, brief
from .._core.problem import Problem, Step
from .._core.simulator import buffers_of


class LiveRange(NamedTuple):
    """Both steps are included. `values` are those that the buffer holds in turn, as in-place ops overwrite it."""

    first_step: int
    last_step: int
    nbytes: int
    values: tuple[str, ...] = ()

    def overlaps(self, other: "LiveRange") -> bool:
        return self.first_step <= other.last_step and other.first_step <= self.last_step


def live_ranges(problem: Problem, steps: Sequence[Step]) -> list[LiveRange]:
    """A value that is computed twice has two."""
    variants = {(op.name, variant.name): variant for op in problem.ops for variant in op.variants}
    ranges: list[LiveRange] = []
    latest: dict[str, int] = {}
    for buffer in buffers_of(problem, steps):
        variant, nbytes = variants[steps[buffer.first_step]], problem.values[buffer.value]
        old = variant.overwrites
        if old and buffer.value == next(new for new in variant.outputs if problem.values[new] == problem.values[old]):
            at = latest[buffer.value] = latest[old]
            ranges[at] = ranges[at]._replace(last_step=buffer.last_step, values=(*ranges[at].values, buffer.value))
        else:
            latest[buffer.value] = len(ranges)
            ranges.append(LiveRange(buffer.first_step, buffer.last_step, nbytes, (buffer.value,)))
    return [found for found in ranges if found.nbytes]


def interference(ranges: Sequence[LiveRange]) -> nx.Graph:
    """Joins the numbers of the ranges that are live together."""
    graph, live = nx.empty_graph(len(ranges)), list[int]()
    for at in sorted(range(len(ranges)), key=ranges.__getitem__):
        live = [other for other in live if ranges[other].last_step >= ranges[at].first_step]
        graph.add_edges_from((other, at) for other in live)
        live.append(at)
    return graph


def longest_path_first(problem: Problem, outputs: Collection[str] | None = None) -> list[Step]:
    """Each op once, depth first from the outputs, with the input that has the longest path behind it first.

    A short branch then runs late, and its result is not held while a long one runs. Ties keep the given order.
    """
    needs, steps = nx.DiGraph(), dict[int, Step]()
    maker: dict[str, int] = {}
    readers: dict[str, list[int]] = {}
    last_read = {value: at for at, op in enumerate(problem.ops) if not op.optional for value in op.variants[0].inputs}
    last_read |= dict.fromkeys(problem.results, len(problem.ops))
    for at, op in enumerate(problem.ops):
        ready = [v for v in op.variants if all(value in maker for value in v.inputs)]
        if op.optional or not ready:
            continue
        variant = next((v for v in ready if last_read.get(v.overwrites or "", at) <= at), ready[0])
        steps[at] = op.name, variant.name
        needs.add_node(at)
        needs.add_edges_from((at, maker[value]) for value in variant.inputs)
        needs.add_edges_from((at, other) for other in readers.get(variant.overwrites or "", ()))
        for value in variant.inputs:
            readers.setdefault(value, []).append(at)
        maker.pop(variant.overwrites or "", None)
        maker.update(dict.fromkeys(variant.outputs, at))
    wanted = problem.results if outputs is None else outputs
    for name in (name for name in wanted if name not in maker):
        raise CheckmateError(f"The output {brief(name)} is not left by any op in the given order.")
    depth: dict[int, int] = {}
    for at in steps:
        depth[at] = 1 + max((depth[other] for other in needs[at]), default=0)
    last = {maker[name] for name in wanted}
    needs.add_edges_from((-1, at) for at in steps if at in last or not needs.in_degree(at))
    needs.add_node(-1)
    order = nx.dfs_postorder_nodes(
        needs, -1, sort_neighbors=lambda ops: iter(sorted(ops, key=lambda at: (-depth[at], at)))
    )
    return [steps[at] for at in order if at >= 0]
