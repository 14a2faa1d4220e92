"""The public face of buffer sharing."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import networkx as nx

from .._core.budget import format_bytes
from .._core.errors import CheckmateError, brief
from .._core.fields import read_flag, read_names
from .._core.names import module_name
from .._core.problem import Problem, Step
from .._core.schedule import Schedule
from .._core.simulator import HasSteps, read_steps
from . import assign
from .ranges import LiveRange, interference, live_ranges, longest_path_first

_METHODS = ("arena", "greedy", "dp")
_MOST_BYTES = 2**48


@dataclass(frozen=True)
class Sharing:
    """Where each shared range lies. With `greedy` or `dp`, ranges at one offset are one buffer.

    The figures are about `ranges` alone. `kept_apart` are the outputs, the parameters' gradients and the exempt.
    """

    ranges: tuple[LiveRange, ...] = field(repr=False)
    offsets: tuple[int, ...] = field(repr=False)
    kept_apart: tuple[LiveRange, ...] = field(repr=False)
    steps: tuple[Step, ...] = field(repr=False)
    unshared_bytes: int
    shared_bytes: int
    lower_bound_bytes: int

    @property
    def interference(self) -> nx.Graph:
        """Its nodes are the numbers of `ranges`, joined where they are live together."""
        return interference(self.ranges)

    def __str__(self) -> str:
        figures = map(format_bytes, (self.unshared_bytes, self.shared_bytes, self.lower_bound_bytes))
        return "{} ranges: {} without sharing, {} with it, and at least {}".format(len(self.ranges), *figures)


def share_buffers(
    source: Schedule | Problem | Sequence[tuple[int, int, int]],
    steps: Sequence[Step] | HasSteps | None = None,
    *,
    method: str = "arena",
    gradients_only: bool = False,
    exempt: Collection[str] = (),
    alignment: int = 64,
) -> Sharing:
    """Share memory among the values of a schedule, or among live ranges given as (first step, last step, bytes).

    A problem without `steps` is put in longest-path-first order.
    method: "arena" gives aligned offsets in one block; "greedy" and "dp" give whole buffers.
    exempt: names of values, ops or modules whose tensors keep memory of their own.
    """
    if not isinstance(method, str) or method not in _METHODS:
        raise CheckmateError(f"There is no method {brief(method)}. Choose from: {', '.join(_METHODS)}.")
    if type(alignment) is not int or not 0 < alignment < _MOST_BYTES:
        raise CheckmateError(f"The alignment must be a positive number of bytes, found {brief(alignment)}.")
    gradients_only = read_flag(gradients_only, "gradients_only")
    steps = None if steps is None else read_steps(steps)
    exempt = () if exempt is None else read_names(exempt, "exempt")
    if isinstance(source, Schedule):
        steps = source.steps if steps is None else steps
        source = source.problem
    if isinstance(source, Problem):
        steps = longest_path_first(source) if steps is None else steps
        every, apart = live_ranges(source, steps), _kept_apart(source, gradients_only, exempt)
    elif steps or gradients_only or exempt:
        raise CheckmateError("Bare live ranges have no steps, kinds or names. Pass a Schedule or a Problem.")
    else:
        every, apart = _read_ranges(source), set()
    ranges = [found for found in every if apart.isdisjoint(found.values)]
    offsets = assign.offsets(assign.aligned(ranges, alignment)) if method == "arena" else _buffers(ranges, method)
    return Sharing(
        tuple(ranges), tuple(offsets), tuple(found for found in every if not apart.isdisjoint(found.values)),
        tuple(steps or ()), sum(found.nbytes for found in ranges),
        max((offset + found.nbytes for offset, found in zip(offsets, ranges, strict=True)), default=0),
        int(assign.live_bytes(ranges).max(initial=0)),
    )  # fmt: skip


def _buffers(ranges: list[LiveRange], method: str) -> list[int]:
    buffers = (assign.greedy if method == "greedy" else assign.dynamic)(ranges)
    starts = accumulate((ranges[buffer[0]].nbytes for buffer in buffers), initial=0)
    offsets = {at: start for buffer, start in zip(buffers, starts, strict=False) for at in buffer}
    return [offsets[at] for at in range(len(ranges))]


def _read_ranges(given: Any) -> list[LiveRange]:
    if not isinstance(given, list | tuple):
        raise CheckmateError(f"Expected a Schedule, a Problem or a list of live ranges, found {brief(given)}.")
    for item in given:
        whole = isinstance(item, list | tuple) and len(item) >= 3 and all(type(n) is int for n in item[:3])
        if not (whole and 0 <= item[0] <= item[1] < 10**7 and 0 <= item[2] < _MOST_BYTES):
            raise CheckmateError(f"A live range is (first step, last step, bytes), in order, found {brief(item)}.")
    return [LiveRange(*item[:3]) for item in given]


def _kept_apart(problem: Problem, gradients_only: bool, exempt: Collection[str]) -> set[str]:
    made = [(op, {value for variant in op.variants for value in variant.outputs}) for op in problem.ops]
    apart = set(problem.results)
    if gradients_only:
        if not any(op.kind for op in problem.ops):
            raise CheckmateError("The problem does not say which ops are backward. Give its ops a 'kind'.")
        apart.update(*(values for op, values in made if op.kind not in ("backward", "boundary")))
    for name in exempt:
        inside = [values for op, values in made if name == op.name or _is_within(op.module, name)]
        if name not in problem.values and not inside:
            raise CheckmateError(f"Cannot exempt {brief(name)}: it is no value, op or module of the problem.")
        apart.update(*([{name}] if name in problem.values else inside))
    return apart


def _is_within(module: str, outer: str) -> bool:
    return any(f"{path}.".startswith(f"{outer}.") for path in (module, module_name(module)))
