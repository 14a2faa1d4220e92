"""The time and memory of calls and of autograd's nodes. Each is measured once, and stands in for similar sizes."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch

from .._torch.allocator import highest
from .._torch.device import hardware
from .forms import form_of

Key = tuple[Any, ...]
"""All that decides a cost: what runs, then layouts and settings. A layout begins with its dtype."""

_MOST_KEYS = 50_000
_NEAR = 2  # the factor by which each size may differ from a measured one
_SMALL_BYTES = 2**16  # an estimate below this will do, however far it is from what was measured
_LARGEST_SETTING = 8  # a larger number is taken for a size, and not for a dimension or a stride
_TIMINGS, _ENOUGH_S = 3, 0.03


@dataclass(eq=False)
class Cost:
    """`peak_bytes` has the outputs, the workspace and the most that the allocator can add to each block."""

    time_s: float = 0.0
    peak_bytes: int = 0
    workspace: int = 0
    outputs: Any = None  # a node's gradients
    doubt_bytes: int = 0  # how much more workspace a node may need that has not been measured yet
    is_one_tensor: bool = False  # a call's result, dense and real, in new memory


FREE = Cost()


class Costs:
    """Those of one model on one device. `changes` counts the costs that were corrected after their first use."""

    def __init__(self, device: torch.device) -> None:
        self.hardware = hardware(device)
        self.device, self.rounding = self.hardware.device, self.hardware.rounding()
        self.counted = lru_cache(_MOST_KEYS)(self.rounding.most)
        self.known: dict[Key, Cost] = {}
        self.recipes: dict[Key, Any] = {}  # those of the usual calls, each with its cost
        self.changes = 0
        self._measured: dict[Hashable, list[tuple[list[int], Cost]]] = {}

    def estimate(self, key: Key, is_erratic: bool) -> tuple[Cost | None, bool]:
        """From the nearest that was measured, and whether that is near enough to do without measuring.

        The workspace of an op that `is_erratic` depends on which algorithm a library picks for the very sizes.
        """
        kind, sizes = _describe(key)
        samples = self._measured.get(kind)
        if not samples:
            return None, False

        def distance(sample: tuple[list[int], Cost]) -> float:
            return max((max(a / b, b / a) for a, b in zip(sizes, sample[0], strict=True)), default=1)

        nearest = min(samples, key=distance)
        ratios = [max(a / b, 1) for a, b in zip(sizes, nearest[0], strict=True)]
        most = max(ratios, default=1)
        growth = min(math.prod(ratios), most**2) * (_NEAR if is_erratic else 1)
        cost = nearest[1]
        cost = replace(
            cost,
            time_s=cost.time_s * (sum(sizes) + 1) / (sum(nearest[0]) + 1),
            peak_bytes=self.rounding.most(int(cost.peak_bytes * growth)),
            workspace=int(cost.workspace * (growth if is_erratic else most)),
        )
        is_near = (distance(nearest) <= _NEAR or cost.peak_bytes <= _SMALL_BYTES) and not is_erratic
        if is_near:
            self._note(key, cost)
        return cost, is_near

    def add(self, key: Key, cost: Cost) -> Cost:
        kind, sizes = _describe(key)
        self._measured.setdefault(kind, []).append((sizes, cost))
        self._note(key, cost)
        return cost

    def _note(self, key: Key, cost: Cost) -> None:
        if len(self.known) > _MOST_KEYS:
            self.known.clear()
        self.known[key] = cost

    def measure(self, work: Callable[[], object]) -> tuple[float, int]:
        """The time and the peak of work that can be repeated."""
        peak_bytes = highest(self.hardware.requests(work, self.rounding), self.rounding.most)
        times = [self.hardware.op_time_s(work)]
        while len(times) < _TIMINGS and sum(times) < _ENOUGH_S:
            times.append(self.hardware.op_time_s(work))
        return min(times), peak_bytes


def _describe(key: Key) -> tuple[Hashable, list[int]]:
    """The key without its sizes, and those sizes."""
    kind: list[Any] = []
    sizes: list[int] = []
    for item in key:
        if type(item) is tuple and item and type(item[0]) is torch.dtype:
            kind.append((item[0], len(item[1]), form_of(item[1], item[2])))
            sizes.append(max(math.prod(item[1]) * item[0].itemsize, 1))
            continue
        for part in item if type(item) is tuple else (item,):
            is_size = type(part) is int and _LARGEST_SETTING < part < 2**62
            kind.append(int if is_size else part)
            sizes += [part] * is_size
    return tuple(kind), sizes
