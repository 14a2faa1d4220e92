"""A sequence of steps that keeps its memory profile up to date through insertions and removals.

Each value has a sorted list of events. It is held between two neighbouring events exactly if the later one reads
it, so an edit changes only its neighbours, and the peak follows in logarithmic time. A read with nothing to read
is counted in BROKEN rather than refused, so that a move can pass through invalid states.
"""

from ..numbered import NOTHING
from . import tables as T
from .compiler import compiled
from .tables import END, FAR, FILL, MAKES, OVERWRITES, READS, SLOTS, Tables

# What a log entry did. An insertion also says how many levels of its inputs may be recomputed for it.
REMOVED = -1


@compiled
def mark(t: Tables, block: int) -> None:
    if not t.is_dirty[block]:
        t.is_dirty[block] = 1
        t.dirty[t.ints[T.DIRTY_COUNT]] = block
        t.ints[T.DIRTY_COUNT] += 1


@compiled
def event_at(t: Tables, value: int, at: int) -> int:
    return t.events[at] if t.events_start[value] <= at < t.events_end[value] else NOTHING


@compiled
def reads(event: int) -> bool:
    return event != NOTHING and event & 3 != MAKES


@compiled
def leaves_value(event: int) -> bool:
    return event != NOTHING and event & 3 != OVERWRITES


@compiled
def find(t: Tables, value: int, position: int) -> int:
    """Where the value's first event at or after `position` is, or would go."""
    low, high = t.events_start[value], t.events_end[value]
    while low < high:
        middle = (low + high) >> 1
        if t.position[t.events[middle] >> 2] < position:
            low = middle + 1
        else:
            high = middle
    return low


@compiled
def read_after(t: Tables, value: int, step: int) -> bool:
    return reads(event_at(t, value, find(t, value, t.position[step] + 1)))


@compiled
def _link(t: Tables, value: int, before: int, after: int, sign: int) -> None:
    if reads(after):
        if leaves_value(before):
            t.change[before >> 2] += sign * t.size[value]
            mark(t, t.position[before >> 2] // SLOTS)
        else:
            t.ints[T.BROKEN] += sign


@compiled
def _edit_events(t: Tables, step: int, sign: int) -> None:
    """Add (+1) or take out (-1) the events of a step."""
    variant = t.variant[step]
    for k in range(t.touch_start[2 * variant], t.touch_start[2 * variant + 2]):
        value = t.touch[k]
        event = 4 * step
        if k < t.touch_start[2 * variant + 1]:
            event += OVERWRITES if t.overwrites[variant] == value else READS
            t.change[step] -= sign * t.size[value]
        at = find(t, value, t.position[step])
        if sign > 0:
            for i in range(t.events_end[value], at, -1):
                t.events[i] = t.events[i - 1]
            t.events[at] = event
            t.events_end[value] += 1
        before, after = event_at(t, value, at - 1), event_at(t, value, at + 1)
        _link(t, value, before, after, -sign)
        _link(t, value, before, event, sign)
        _link(t, value, event, after, sign)
        if sign < 0:
            t.events_end[value] -= 1
            for i in range(at, t.events_end[value]):
                t.events[i] = t.events[i + 1]
        t.ints[T.EVENTS_LEFT] -= sign
    t.runs[t.op[variant]] += sign
    t.floats[T.TIME] += sign * t.time[variant]
    mark(t, t.position[step] // SLOTS)


@compiled
def _put(t: Tables, variant: int, position: int) -> int:
    t.ints[T.FREE_COUNT] -= 1
    step, block = t.free[t.ints[T.FREE_COUNT]], position // SLOTS
    for slot in range(block * SLOTS + t.count[block], position, -1):
        t.slots[slot] = t.slots[slot - 1]
        t.position[t.slots[slot]] = slot
    t.count[block] += 1
    t.slots[position], t.position[step], t.variant[step], t.change[step] = step, position, variant, 0
    _edit_events(t, step, 1)
    return step


@compiled
def _take(t: Tables, step: int) -> None:
    _edit_events(t, step, -1)
    block = t.position[step] // SLOTS
    t.count[block] -= 1
    for slot in range(t.position[step], block * SLOTS + t.count[block]):
        t.slots[slot] = t.slots[slot + 1]
        t.position[t.slots[slot]] = slot
    t.variant[step] = NOTHING
    t.free[t.ints[T.FREE_COUNT]] = step
    t.ints[T.FREE_COUNT] += 1


@compiled
def _log(t: Tables, step: int, action: int) -> None:
    at = 4 * t.ints[T.LOG_COUNT]
    t.log[at], t.log[at + 1], t.log[at + 2], t.log[at + 3] = t.variant[step], step, t.position[step], action
    t.ints[T.LOG_COUNT] += 1


@compiled
def insert(t: Tables, variant: int, position: int, depth: int) -> int:
    """Put a step before the one at `position`. Where a table is full, the move is marked as failed."""
    first, last = t.touch_start[2 * variant], t.touch_start[2 * variant + 2]
    full = t.count[position // SLOTS] >= SLOTS - 1 or t.ints[T.LOG_COUNT] == T.LOG_LENGTH
    full |= t.ints[T.FREE_COUNT] == 0 or t.ints[T.EVENTS_LEFT] < last - first
    for k in range(first, last):
        full |= t.events_end[t.touch[k]] == t.events_start[t.touch[k] + 1]
    if full or t.ints[T.FAILED]:
        t.ints[T.FAILED] = 1
        return NOTHING
    step = _put(t, variant, position)
    _log(t, step, depth)
    return step


@compiled
def remove(t: Tables, step: int) -> None:
    if t.ints[T.LOG_COUNT] == T.LOG_LENGTH or t.ints[T.FAILED]:
        t.ints[T.FAILED] = 1
        return
    _log(t, step, REMOVED)
    _take(t, step)


@compiled
def replace(t: Tables, step: int, variant: int, depth: int) -> None:
    """The step keeps its number, because free numbers are a stack."""
    position = t.position[step]
    remove(t, step)
    insert(t, variant, position, depth)


@compiled
def undo(t: Tables) -> None:
    for entry in range(t.ints[T.LOG_COUNT] - 1, -1, -1):
        if t.log[4 * entry + 3] == REMOVED:
            _put(t, t.log[4 * entry], t.log[4 * entry + 2])
        else:
            _take(t, t.log[4 * entry + 1])


@compiled
def refresh(t: Tables) -> None:
    """Bring the tree up to date. The peak is then `highest[1]`."""
    for i in range(t.ints[T.DIRTY_COUNT]):
        block = t.dirty[i]
        t.is_dirty[block] = 0
        held, highest = 0, -FAR
        for slot in range(block * SLOTS, block * SLOTS + t.count[block]):
            highest = max(highest, held + t.extra[t.variant[t.slots[slot]]])
            held += t.change[t.slots[slot]]
        node = t.ints[T.LEAVES] + block
        while node and (t.total[node] != held or t.highest[node] != highest):
            t.total[node], t.highest[node] = held, highest
            left = node & ~1
            held = t.total[left] + t.total[left + 1]
            highest = max(t.highest[left], t.total[left] + t.highest[left + 1])
            node >>= 1
    t.ints[T.DIRTY_COUNT] = 0


@compiled
def summed_excess(t: Tables) -> float:
    """How far each block's highest step is over the budget, added up."""
    node, held, excess = 1, 0, 0.0
    while True:
        over = held + t.highest[node] - t.ints[T.BUDGET]
        if over > 0 and node < t.ints[T.LEAVES]:
            node *= 2
            continue
        excess += max(over, 0)
        held += t.total[node]
        while node & 1:
            node >>= 1
        if node == 0:
            return excess
        node += 1


@compiled
def spread(t: Tables) -> None:
    """Build the sequence from `current`, with its spare room spread evenly."""
    length, values = t.ints[T.LENGTH], t.ints[T.VALUES]
    for value in range(values):
        t.events_end[value] = t.is_result[value] + T.SPARE_EVENTS
    for i in range(length):
        for k in range(t.touch_start[2 * t.current[i]], t.touch_start[2 * t.current[i] + 2]):
            t.events_end[t.touch[k]] += 1
    t.ints[T.BROKEN] = 0
    for value in range(values):
        start = t.events_start[value]
        t.events_start[value + 1] = start + t.events_end[value]
        t.events_end[value] = start + t.is_result[value]
        t.events[start] = 4 * END + READS
        t.ints[T.BROKEN] += t.is_result[value]
    for op in range(t.ints[T.OPS]):
        t.runs[op] = 0
    for i in range(t.ints[T.MAX_STEPS]):
        t.free[i] = t.ints[T.MAX_STEPS] - i
    blocks, leaves = length // FILL + 1, 2
    while leaves < blocks:
        leaves *= 2
    for block in range(leaves):
        t.count[block] = t.is_dirty[block] = t.total[block] = t.total[leaves + block] = 0
        t.highest[block] = t.highest[leaves + block] = -FAR
    t.ints[T.BLOCKS], t.ints[T.LEAVES], t.ints[T.DIRTY_COUNT] = blocks, leaves, 0
    t.ints[T.FREE_COUNT], t.ints[T.EVENTS_LEFT] = t.ints[T.MAX_STEPS], t.ints[T.EVENT_LIMIT]
    t.floats[T.TIME], t.position[END] = 0.0, FAR
    for i in range(length):
        _put(t, t.current[i], i // FILL * SLOTS + i % FILL)
    refresh(t)


@compiled
def gather(t: Tables, into: list[int]) -> int:
    """Write the variants in order, and return how many there are."""
    length = 0
    for block in range(t.ints[T.BLOCKS]):
        for slot in range(block * SLOTS, block * SLOTS + t.count[block]):
            into[length] = t.variant[t.slots[slot]]
            length += 1
    return length
