"""Completes a move: makes what is missing, drops what is unread, and runs in place what now may."""

import numpy as np

from ..numbered import NOTHING
from . import tables as T
from .compiler import compiled
from .sequence import event_at, find, insert, leaves_value, read_after, reads, remove, replace
from .tables import END, FAR, MAKES, SLOTS, Tables

# Unsigned, because the compiler takes it that signed numbers never overflow.
_FACTOR, _INCREMENT = np.uint64(6364136223846793005), np.uint64(1442695040888963407)


@compiled
def below(t: Tables, limit: int) -> int:
    """A random number in range(limit), from Knuth's 64-bit congruential generator."""
    t.ints[T.RANDOM] = np.int64(np.uint64(t.ints[T.RANDOM]) * _FACTOR + _INCREMENT)
    return ((t.ints[T.RANDOM] >> 33) & 0x7FFFFFFF) * limit >> 31


@compiled
def between(t: Tables, low: int, high: int) -> int:
    return low + below(t, high - low)


@compiled
def can_drop(t: Tables, step: int) -> bool:
    op = t.op[t.variant[step]]
    return t.runs[op] > t.least_runs[op]


@compiled
def end_position(t: Tables) -> int:
    last = t.ints[T.BLOCKS] - 1
    return last * SLOTS + t.count[last]


@compiled
def _added_bytes(t: Tables, variant: int, position: int) -> int:
    """The bytes that a step at `position` would read and that are not held there anyway."""
    added = 0
    for k in range(t.touch_start[2 * variant], t.touch_start[2 * variant + 1]):
        if not reads(event_at(t, t.touch[k], find(t, t.touch[k], position))):
            added += t.size[t.touch[k]]
    return added


@compiled
def _pick_producer(t: Tables, value: int, position: int) -> int:
    first, last = t.producers_start[value], t.producers_start[value + 1]
    variant = t.producers[between(t, first, last)]
    if last - first > 1:
        by_memory = below(t, 3) == 0
        for _ in range(below(t, 4)):
            rival = t.producers[between(t, first, last)]
            if by_memory:
                wins = _added_bytes(t, rival, position) < _added_bytes(t, variant, position)
            else:
                wins = t.time[rival] < t.time[variant]
            if wins:
                variant = rival
    return variant


@compiled
def _earlier_run(t: Tables, variant: int, position: int) -> int:
    """A step of the variant's op before `position`, found through the values that they share."""
    found = NOTHING
    for k in range(t.touch_start[2 * variant], t.touch_start[2 * variant + 2]):
        for at in range(t.events_start[t.touch[k]], find(t, t.touch[k], position)):
            step = t.events[at] >> 2
            if t.op[t.variant[step]] == t.op[variant] and (found == NOTHING or below(t, 3) == 0):
                found = step
    return found


@compiled
def _early_position(t: Tables, variant: int, position: int) -> int:
    """Beside an earlier use of an input that is larger than the outputs, as when packing it; else `position`."""
    for k in range(t.touch_start[2 * variant], t.touch_start[2 * variant + 1]):
        value = t.touch[k]
        first, last = t.events_start[value], find(t, value, position)
        if t.size[value] > t.size[t.touch[t.touch_start[2 * variant + 1]]] and first < last:
            event = t.events[between(t, first, min(last, first + 1 + below(t, 4)))]
            return t.position[event >> 2] + leaves_value(event)
    return position


@compiled
def supply(t: Tables, value: int, reader: int, depth: int) -> bool:
    """Make `value` for the step `reader`, and up to `depth` / 2 levels of what that needs."""
    if t.producers_start[value] == t.producers_start[value + 1]:
        return False
    position = end_position(t) if reader == END else t.position[reader]
    variant = _pick_producer(t, value, position)
    may_repeat = t.runs[t.op[variant]] < t.most_runs[t.op[variant]]
    at = find(t, value, position)
    if at == t.events_start[value] and (not may_repeat or below(t, 4)):
        step = _earlier_run(t, variant, position)
        if step != NOTHING:
            replace(t, step, variant, 0)
            return True
        position = _early_position(t, variant, position)
    if not may_repeat:
        return False
    following = event_at(t, value, at + 1)
    near = following != NOTHING and t.position[following >> 2] - position < 2 * SLOTS
    insert(t, variant, position, depth)
    # A recomputation just after the new one has become a duplicate.
    if near and following & 3 == MAKES and can_drop(t, following >> 2):
        remove(t, following >> 2)
    return True


@compiled
def _recompute_inputs(t: Tables, step: int, depth: int) -> None:
    """Recompute the large inputs that only this step would keep alive.

    Each level takes two off `depth`. Its lowest bit says whether a value that was in use just before counts too.
    """
    variant, made = t.variant[step], 0
    for k in range(t.touch_start[2 * variant + 1], t.touch_start[2 * variant + 2]):
        made += t.size[t.touch[k]]
    for k in range(t.touch_start[2 * variant], t.touch_start[2 * variant + 1]):
        value = t.touch[k]
        before = event_at(t, value, find(t, value, t.position[step]) - 1)
        distant = before != NOTHING and t.position[step] - t.position[before >> 2] > (1 if depth & 1 else SLOTS // 2)
        if distant and 8 * t.size[value] > made and not read_after(t, value, step) and below(t, 8):
            supply(t, value, step, depth - 2)


@compiled
def _can_switch(t: Tables, step: int, variant: int) -> bool:
    if t.overwrites[variant] != NOTHING and read_after(t, t.overwrites[variant], step):
        return False
    now = t.variant[step]
    for k in range(t.touch_start[2 * now + 1], t.touch_start[2 * now + 2]):
        still_made = False
        for j in range(t.touch_start[2 * variant + 1], t.touch_start[2 * variant + 2]):
            still_made |= t.touch[j] == t.touch[k]
        if not still_made and read_after(t, t.touch[k], step):
            return False
    return True


@compiled
def _simplify(t: Tables, step: int) -> bool:
    """Drop the step if nothing reads it, or give it a variant that costs less."""
    variant = t.variant[step]
    needed = not can_drop(t, step)
    for k in range(t.touch_start[2 * variant + 1], t.touch_start[2 * variant + 2]):
        needed = needed or read_after(t, t.touch[k], step)
    if not needed:
        remove(t, step)
        return True
    for k in range(t.better_start[variant], t.better_start[variant + 1]):
        if _can_switch(t, step, t.better[k]):
            replace(t, step, t.better[k], 0)
            return True
    return False


@compiled
def _mend(t: Tables, value: int) -> None:
    """Mend the value's first broken read. The edit is logged, so the value is looked at again."""
    for at in range(t.events_start[value], t.events_end[value]):
        before, event = event_at(t, value, at - 1), t.events[at]
        if reads(event) and not leaves_value(before):
            harmless = NOTHING if before == NOTHING else t.harmless[t.variant[before >> 2]]
            supplied = (harmless == NOTHING or below(t, 8) == 0) and supply(t, value, event >> 2, below(t, 6))
            if not supplied and harmless != NOTHING:
                replace(t, before >> 2, harmless, 0)
            elif not supplied:
                t.ints[T.FAILED] = 1
            return


@compiled
def _tidy(t: Tables, value: int) -> None:
    at = t.events_start[value]
    while at < t.events_end[value]:
        step = t.events[at] >> 2
        if t.position[step] != FAR and not reads(event_at(t, value, at + 1)) and _simplify(t, step):
            return
        at += 1


@compiled
def settle(t: Tables, start: int, most_edits: int) -> bool:
    """Follow up the log from entry `start`. False if no valid sequence came of it."""
    mended = tidied = start
    while not t.ints[T.FAILED] and tidied < t.ints[T.LOG_COUNT] <= start + most_edits:
        mending = mended < t.ints[T.LOG_COUNT]
        entry = 4 * (mended if mending else tidied)
        variant, step, depth = t.log[entry], t.log[entry + 1], t.log[entry + 3]
        if mending and depth > 1 and t.variant[step] == variant:
            _recompute_inputs(t, step, depth)
        for k in range(t.touch_start[2 * variant], t.touch_start[2 * variant + 2]):
            if not mending:
                _tidy(t, t.touch[k])
            elif t.ints[T.BROKEN]:
                _mend(t, t.touch[k])
        mended += mending
        tidied += not mending
    return not t.ints[T.FAILED] and not t.ints[T.BROKEN]
