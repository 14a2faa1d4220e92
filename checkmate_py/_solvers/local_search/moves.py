"""The changes that the search tries. Each makes a first edit, which `repair.settle` completes."""

from ..numbered import NOTHING
from . import tables as T
from .compiler import compiled
from .repair import below, between, can_drop, end_position, settle, supply
from .sequence import event_at, find, insert, reads, remove, replace
from .tables import FAR, MAKES, OVERWRITES, SLOTS, Tables

_MOST_EDITS = 120
_LONGEST_RUN = 8


@compiled
def _step_in(t: Tables, first_block: int, last_block: int) -> int:
    block = between(t, max(first_block, 0), min(last_block + 1, t.ints[T.BLOCKS]))
    slot = below(t, max(t.count[block], T.FILL + 2))  # a short block's steps are picked no more often than others
    return t.slots[block * SLOTS + slot] if slot < t.count[block] else NOTHING


@compiled
def _crowded_position(t: Tables) -> int:
    """The position of a step that is over the budget or at the peak. The tree must be up to date."""
    level = min(t.ints[T.BUDGET], t.highest[1] - 1) if below(t, 2) else t.highest[1] - 1
    node, held = 1, 0
    while node < t.ints[T.LEAVES]:
        node *= 2
        right_is_over = held + t.total[node] + t.highest[node + 1] > level
        if right_is_over and (held + t.highest[node] <= level or below(t, 2)):
            held += t.total[node]
            node += 1
    block = node - t.ints[T.LEAVES]
    position, highest = block * SLOTS, -FAR
    for slot in range(block * SLOTS, block * SLOTS + t.count[block]):
        if held + t.extra[t.variant[t.slots[slot]]] > highest:
            position, highest = slot, held + t.extra[t.variant[t.slots[slot]]]
        held += t.change[t.slots[slot]]
    return position


@compiled
def _depth(t: Tables) -> int:
    return below(t, 2 << below(t, 5))


@compiled
def _waiting_input(t: Tables, step: int, across: int) -> int:
    """A random input of the step, if it has been held unread since before the position `across`."""
    first, last = t.touch_start[2 * t.variant[step]], t.touch_start[2 * t.variant[step] + 1]
    if first == last:
        return NOTHING
    value = t.touch[between(t, first, last)]
    before = t.events[find(t, value, t.position[step]) - 1]
    return value if t.size[value] and t.position[before >> 2] < across else NOTHING


@compiled
def _switch(t: Tables, step: int) -> bool:
    op = t.op[t.variant[step]]
    variant = t.variants[between(t, t.variants_start[op], t.variants_start[op + 1])]
    if variant == t.variant[step]:
        return False
    replace(t, step, variant, below(t, 2) * _depth(t))
    return True


@compiled
def _drop(t: Tables, step: int) -> bool:
    if not can_drop(t, step):
        return False
    variant = t.variant[step]
    for k in range(t.touch_start[2 * variant + 1], t.touch_start[2 * variant + 2]):
        at = find(t, t.touch[k], t.position[step])
        after = event_at(t, t.touch[k], at + 1)
        if at == t.events_start[t.touch[k]] and reads(after):
            # The only source of a value: let its reader do without it instead.
            return t.least_runs[t.op[variant]] == 0 and after >> 2 != T.END and _switch(t, after >> 2)
    remove(t, step)
    return True


@compiled
def _window(t: Tables, first: int, last: int) -> tuple[int, int]:
    """The earliest and latest positions that the steps at positions `first` to `last` could move to."""
    low, high = 0, end_position(t)
    for position in range(first, last + 1):
        variant = t.variant[t.slots[position]]
        for k in range(t.touch_start[2 * variant], t.touch_start[2 * variant + 2]):
            value = t.touch[k]
            at = find(t, value, last + 1)
            after = event_at(t, value, at)
            if k >= t.touch_start[2 * variant + 1]:
                if reads(after):
                    high = min(high, t.position[after >> 2])
                continue
            if after != NOTHING and after & 3 == OVERWRITES and t.harmless[t.variant[after >> 2]] == NOTHING:
                high = min(high, t.position[after >> 2])
            while t.events[at - 1] & 3 != MAKES:
                at -= 1
            if t.position[t.events[at - 1] >> 2] < first:
                low = max(low, t.position[t.events[at - 1] >> 2] + 1)
    return low, high


@compiled
def _shift(t: Tables, step: int, length: int) -> bool:
    """Move a run of steps, to either end of its window or somewhere in it."""
    first = t.position[step]
    block = first // SLOTS
    length = min(length, block * SLOTS + t.count[block] - first)
    low, high = _window(t, first, first + length - 1)
    kind = below(t, 4)
    if kind >= 2:
        reach = 1 if kind == 2 else t.ints[T.BLOCKS]
        to = between(t, max(low // SLOTS, block - reach), min(high // SLOTS, block + reach) + 1)
        target = min(max(to * SLOTS + below(t, t.count[to] + 1), low), high)
    else:
        target = high if kind else low
    if first <= target <= first + length:
        return False
    # A step that is put off for long may do better to make its inputs again than to have them held.
    depth = _depth(t) if length == 1 and target - first > SLOTS and below(t, 2) else 0
    for moved in range(length):
        # Within one block, each move shifts the positions between the two places by one.
        same_block = target // SLOTS == block
        source = first + moved if same_block and target < first else first
        variant = t.variant[t.slots[source]]
        remove(t, t.slots[source])
        insert(t, variant, target - 1 if same_block and target > first else target + moved, depth)
        if t.ints[T.FAILED]:
            return False
    return True


@compiled
def _random_move(t: Tables) -> bool:
    kind = below(t, 100)
    for _ in range(6):
        step = _step_in(t, 0, t.ints[T.BLOCKS])
        if step == NOTHING:
            continue
        if kind < 25:
            value = _waiting_input(t, step, t.position[step] - 2)
            began = value != NOTHING and supply(t, value, step, _depth(t))
        elif kind < 50:
            began = _drop(t, step)
        elif kind < 70:
            began = _switch(t, step)
        else:
            began = _shift(t, step, 1 if kind < 88 else between(t, 2, _LONGEST_RUN + 1))
        if began or t.ints[T.FAILED]:
            return began
    return False


@compiled
def _relieving_move(t: Tables) -> bool:
    """Aim at a place that is over the budget: change a step there, or stop holding a value across it."""
    crowded = _crowded_position(t)
    block, kind = crowded // SLOTS, below(t, 10)
    if kind < 3:
        step = t.slots[crowded] if kind < 2 else _step_in(t, block - 1, block + 1)
        if step != NOTHING and (_switch(t, step) if below(t, 2) else _shift(t, step, 1)):
            return True
    for _ in range(24):
        step = _step_in(t, block, block + (2 if kind < 5 else t.ints[T.BLOCKS]))
        if step == NOTHING or t.position[step] <= crowded:
            continue
        value = _waiting_input(t, step, crowded)
        if value == NOTHING:
            continue
        way = below(t, 8)
        if (way == 0 and _shift(t, step, 1)) or (way == 1 and _switch(t, step)) or supply(t, value, step, _depth(t)):
            return True
    return False


@compiled
def try_move(t: Tables, relieve: bool) -> bool:
    """Make one move. False if it must be undone."""
    start = t.ints[T.LOG_COUNT]
    began = _relieving_move(t) if relieve else _random_move(t)
    return began and settle(t, start, _MOST_EDITS)
