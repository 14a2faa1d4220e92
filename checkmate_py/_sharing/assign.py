"""Puts live ranges into shared buffers, or at offsets in one arena."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from .ranges import LiveRange

_ROUNDS = 200
_MOST_PLACEMENTS = 100_000
_CLOSE_ENOUGH = 1.005


def _by_size(ranges: Sequence[LiveRange]) -> list[int]:
    return sorted(range(len(ranges)), key=lambda at: (-ranges[at].nbytes, ranges[at].first_step))


def greedy(ranges: Sequence[LiveRange]) -> list[list[int]]:
    """From the largest down, each range joins the smallest buffer that is free throughout."""
    buffers: list[list[int]] = []
    for at in _by_size(ranges):
        free = (b for b in reversed(buffers) if not any(ranges[at].overlaps(ranges[other]) for other in b))
        if (buffer := next(free, None)) is None:
            buffers.append([at])
        else:
            buffer.append(at)
    return buffers


def dynamic(ranges: Sequence[LiveRange]) -> list[list[int]]:
    """The largest range that is left opens a buffer, and weighted interval scheduling fills it with the most bytes."""
    left, buffers = _by_size(ranges), []
    while left:
        others = sorted(
            (at for at in left if not ranges[at].overlaps(ranges[left[0]])), key=lambda at: ranges[at].last_step
        )
        ends = [ranges[at].last_step for at in others]
        before = [bisect_left(ends, ranges[at].first_step) for at in others]
        best = [0]
        for at, earlier in zip(others, before, strict=True):
            best.append(max(best[-1], best[earlier] + ranges[at].nbytes))
        buffer, count = [left[0]], len(others)
        while count:
            taken = best[count] > best[count - 1]
            buffer += [others[count - 1]] if taken else []
            count = before[count - 1] if taken else count - 1
        buffers.append(buffer)
        left = sorted(set(left).difference(buffer), key=left.index)
    return buffers


def live_bytes(ranges: Sequence[LiveRange], steps: int = 0) -> np.ndarray:
    change = np.zeros(max([steps, *(r.last_step + 1 for r in ranges)]) + 1, np.int64)
    for found in ranges:
        change[found.first_step] += found.nbytes
        change[found.last_step + 1] -= found.nbytes
    return change.cumsum()[:-1]


def aligned(ranges: Sequence[LiveRange], alignment: int) -> list[LiveRange]:
    return [found._replace(nbytes=-(-found.nbytes // alignment) * alignment) for found in ranges]


def first_fit(ranges: Sequence[LiveRange], order: Sequence[int], capacity: int = 2**62) -> np.ndarray:
    """Each range in turn takes the lowest offset that is free. -1 if that is past the capacity."""
    first, last, size = (np.array([found[part] for found in ranges], np.int64) for part in range(3))
    offsets = np.full(len(ranges), -1, np.int64)
    for at in order:
        taken = np.flatnonzero((offsets >= 0) & (first <= last[at]) & (last >= first[at]))
        taken = taken[np.argsort(offsets[taken])]
        starts = np.concatenate(([0], np.maximum.accumulate(offsets[taken] + size[taken])))
        fitting = starts[np.append(offsets[taken], capacity) - starts >= size[at]]
        offsets[at] = fitting[0] if len(fitting) else -1
    return offsets


def offsets(ranges: Sequence[LiveRange]) -> list[int]:
    """First fit, again and again: each time, the ranges that ended above the bound go earlier."""
    size = np.array([found.nbytes for found in ranges], np.int64)
    lengths = np.array([found.last_step - found.first_step + 1 for found in ranges])
    bound, rng = live_bytes(ranges).max(initial=0), np.random.default_rng(0)
    priorities = [size * 1.0, lengths * 1.0, np.sqrt(size * 1.0 * lengths)]
    best, best_top = np.zeros(0, np.int64), np.inf
    for number in range(max(min(_ROUNDS, _MOST_PLACEMENTS // (len(ranges) + 1)), len(priorities))):
        priority = priorities[number % len(priorities)]
        found = first_fit(ranges, np.argsort(-priority, kind="stable").tolist())
        if (top := (found + size).max(initial=0)) < best_top:
            best, best_top = found, top
        if best_top <= bound * _CLOSE_ENOUGH:
            break
        priority *= np.where(found + size > bound, rng.uniform(1, 3, len(ranges)), 1)
    return best.tolist()
