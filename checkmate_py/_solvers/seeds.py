"""Checkpointed plans for any graph, chain or not, that the searches start from."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from .index import Index, Plan
from .plans import Builder, fastest, leanest, plain_plan, swap_variants, turn_of


def segmented(index: Index, plain: Plan) -> Iterator[Plan]:
    """Checkpointing after Chen et al. (2016), with several numbers of segments.

    Forward is split into segments. What only its own segment reads in forward is
    dropped, and made again when it is next read.
    """
    made = {value: at for at, c in reversed(list(enumerate(plain))) for value in index.choices[c].outputs}
    turn = turn_of(index, plain)
    last_read = {value: at for at, c in enumerate(plain[:turn]) for value in index.choices[c].inputs}
    read_later = {value for c in plain[turn:] for value in index.choices[c].inputs}
    crossing = np.zeros(turn + 1)
    for value, at in last_read.items():
        crossing[made[value] + 1 : at + 1] += index.sizes[value]
    stored = list(accumulate(index.bytes_of(list(read_later & set(index.choices[c].outputs))) for c in plain[:turn]))
    if not stored or not stored[-1]:
        return
    # Encodings are small, and a token that was dropped would have its op run again before the boundary.
    kept = {v for c in plain if index.optional[index.choices[c].op] for v in index.choices[c].outputs}
    kept |= {value for value in made if not index.sizes[value]}
    for count in sorted({round(count) for count in np.geomspace(2, max(2 * len(plain) ** 0.5, 2), 6)}):
        for shrinking in (False, True):
            cuts = _cuts(stored, crossing, count, shrinking)
            segment = np.searchsorted(cuts, np.arange(turn + 1), side="right")
            inner = {v for v, at in made.items() if at < turn and segment[at] == segment[last_read.get(v, at)]}
            if (plan := _with_dropped(index, plain, turn, inner - kept)) is not None:
                yield plan


def _cuts(stored: list[int], crossing: np.ndarray, count: int, shrinking: bool) -> list[int]:
    """Near equal shares of what backward reads, at the narrowest places.

    Later segments run backward while more checkpoints are held, so `shrinking` gives them less.
    """
    shares = np.linspace(0, 1, 4 * count + 1)
    marks = np.searchsorted(stored, stored[-1] * (1 - (1 - shares) ** 1.6 if shrinking else shares))
    windows = ((marks[at - 1], marks[at + 1] + 1) for at in range(4, 4 * count, 4))
    return sorted({int(low + crossing[low:high].argmin()) for low, high in windows})


def _with_dropped(index: Index, plain: Plan, turn: int, dropped: set[int]) -> Plan | None:
    builder = Builder(index)
    for at, c in enumerate(plain):
        if at == turn:
            builder.drop(dropped)
        if not builder.run(c):
            return None
    return builder.finish()


def best_seed(index: Index, budget_bytes: int) -> Plan | None:
    """The best of the direct plans, which may still be over the budget."""
    plain = plain_plan(index)
    if not plain:
        return plain
    quick = swap_variants(index, plain, fastest)
    if index.peak(quick) <= budget_bytes:
        return quick
    plans = [swap_variants(index, plan, leanest) for plan in (plain, *segmented(index, plain))]
    return min(plans, key=lambda plan: index.rank(plan, budget_bytes))
