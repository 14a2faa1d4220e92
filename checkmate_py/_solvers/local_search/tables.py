"""The arrays that the compiled search works on."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numba
import numpy as np

from ..numbered import NOTHING, NumberedProblem, Plan, remembered
from .compiler import pointers_to

# Steps live in blocks with room to spare, so an insertion shifts few others. A position is block * SLOTS + slot.
SLOTS = 32
FILL = 8
END = 0  # the step, after all others, that reads the results
FAR = 2**62
LOG_LENGTH = 400
SPARE_EVENTS = 8

# An event is step * 4 + kind.
MAKES, READS, OVERWRITES = 0, 1, 2

# The entries of `Tables.ints`.
(
    VALUES, OPS, MAX_STEPS, EVENTS_LEFT, BLOCKS, LEAVES, FREE_COUNT, DIRTY_COUNT, LOG_COUNT, BROKEN, FAILED,
    BUDGET, RANDOM, LENGTH, BEST_LENGTH, BEST_PEAK, EVENT_LIMIT, INT_COUNT,
) = range(18)  # fmt: skip
# The entries of `Tables.floats`.
TIME, BEST_TIME, WEIGHT, LEAST_WEIGHT, MOST_WEIGHT, FLOAT_COUNT = range(6)


class Tables(NamedTuple):
    """A pair `x_start`, `x` is a list of lists: `x[x_start[i]:x_start[i + 1]]` belongs to `i`."""

    ints: Any
    floats: Any
    # By variant. List 2v of `touch` holds the inputs of v, and list 2v + 1 its outputs.
    op: Any
    time: Any
    extra: Any
    overwrites: Any
    harmless: Any  # the closest variant that overwrites nothing
    touch_start: Any
    touch: Any
    better_start: Any
    better: Any  # variants that cost no more, if the step can do without an output or may overwrite
    # By op.
    variants_start: Any
    variants: Any
    least_runs: Any
    most_runs: Any
    runs: Any
    # By value. Its events are sorted by position.
    size: Any
    is_result: Any
    producers_start: Any
    producers: Any
    events_start: Any
    events_end: Any
    events: Any
    # By step.
    variant: Any
    position: Any
    change: Any  # held bytes after the step, less those before it
    free: Any
    # By block, and a segment tree over the blocks: the sum of changes, and the highest memory from its start.
    slots: Any
    count: Any
    is_dirty: Any
    dirty: Any
    total: Any
    highest: Any
    # The edits of the move in progress: variant, step, position, and what was done.
    log: Any
    current: Any
    best: Any


as_pointers = pointers_to(
    {name: numba.float64 if name in ("floats", "time") else numba.int64 for name in Tables._fields}
)


def addresses_of(tables: Tables) -> np.ndarray:
    """What `as_pointers` takes. It does not keep the tables alive."""
    return np.array([array.ctypes.data for array in tables], np.uintp)


def make_tables(numbered: NumberedProblem, plan: Plan) -> Tables:
    fixed, ops, values = _fixed_tables(numbered), len(numbered.of_op), len(numbered.sizes)
    max_steps = max(6 * ops, 2 * len(plan)) + 64
    leaves = 1 << (max_steps // FILL + 1).bit_length()
    touched = np.diff(fixed["touch_start"][::2])
    most_touched = np.maximum.reduceat(touched, [group.start for group in numbered.of_op])
    event_limit = int(6 * most_touched.sum() + 2 * touched[plan].sum())

    def zeros(length: int) -> np.ndarray:
        return np.zeros(length, np.int64)

    ints = zeros(INT_COUNT)
    ints[[VALUES, OPS, MAX_STEPS, EVENT_LIMIT]] = values, ops, max_steps, event_limit
    return Tables(
        **fixed,
        ints=ints,
        floats=np.zeros(FLOAT_COUNT),
        runs=zeros(ops),
        events_start=zeros(values + 1),
        events_end=zeros(values),
        events=zeros(event_limit + (SPARE_EVENTS + 1) * values),
        **{name: zeros(max_steps + 1) for name in ("variant", "position", "change", "free", "current", "best")},
        slots=zeros(leaves * SLOTS),
        **{name: zeros(leaves) for name in ("count", "is_dirty", "dirty")},
        total=zeros(2 * leaves),
        highest=zeros(2 * leaves),
        log=zeros(4 * LOG_LENGTH),
    )


@remembered
def _fixed_tables(numbered: NumberedProblem) -> dict[str, np.ndarray]:
    """Those that the search only reads."""
    variants = numbered.variants

    def array(items: Sequence[int]) -> np.ndarray:
        return np.array(items, np.int64)

    def lists(name: str, items: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
        return {f"{name}_start": array([0, *accumulate(map(len, items))]), name: array(list(chain(*items)))}

    return dict(
        op=array([variant.op for variant in variants]),
        time=np.array([variant.time for variant in variants], np.float64),
        extra=array([variant.extra_bytes for variant in variants]),
        overwrites=array([variant.overwrites for variant in variants]),
        harmless=array([_harmless(numbered, k) for k in range(len(variants))]),
        **lists("touch", [side for variant in variants for side in (variant.inputs, variant.outputs)]),
        **lists("better", [_better(numbered, k) for k in range(len(variants))]),
        **lists("variants", numbered.useful),
        least_runs=array([not optional for optional in numbered.optional]),
        most_runs=array([1 if once else FAR for once in numbered.once]),
        size=array(numbered.sizes),
        is_result=array([value in numbered.results for value in range(len(numbered.sizes))]),
        **lists("producers", numbered.producers),
    )


def _harmless(numbered: NumberedProblem, k: int) -> int:
    now = numbered.variants[k]
    if now.overwrites == NOTHING:
        return k
    twins = [
        (variant.workspace > now.workspace, len(variant.outputs), variant.time, other)
        for other in numbered.useful[now.op]
        if (variant := numbered.variants[other]).overwrites == NOTHING
        and set(variant.outputs) >= set(now.outputs)
        and set(variant.inputs) <= set(now.inputs)
    ]
    return min(twins)[-1] if twins else NOTHING


def _better(numbered: NumberedProblem, k: int) -> list[int]:
    now = numbered.variants[k]
    better = [
        (variant.extra_bytes, variant.time, other)
        for other in numbered.useful[now.op]
        if (variant := numbered.variants[other]).time <= now.time
        and variant.extra_bytes < now.extra_bytes
        and set(variant.outputs) <= set(now.outputs)
        and set(variant.inputs) <= set(now.inputs)
    ]
    return [other for *_, other in sorted(better)]
