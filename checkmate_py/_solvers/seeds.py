"""Checkpointed plans for any graph, chain or not, that the searches start from."""

import math
from collections.abc import Iterator
from itertools import accumulate, chain, product

import numpy as np

from .clock import STEP_S, Clock
from .numbered import NumberedProblem, Plan
from .plans import Builder, fastest, leanest, plain_plan, swap_variants, turn_of


def segmented(numbered: NumberedProblem, plain: Plan, clock: Clock | None = None) -> Iterator[Plan]:
    """Checkpointing after Chen et al. (2016), with several numbers of segments.

    Forward is split into segments. What only its own segment reads in forward is
    dropped, and made again when it is next read. The likeliest plan comes first, whatever the clock says.
    """
    made = {value: at for at, k in reversed(list(enumerate(plain))) for value in numbered.variants[k].outputs}
    turn = turn_of(numbered, plain)
    last_read = {value: at for at, k in enumerate(plain[:turn]) for value in numbered.variants[k].inputs}
    read_later = {value for k in plain[turn:] for value in numbered.variants[k].inputs}
    change = [0] * (turn + 1)
    for value, at in last_read.items():
        change[made[value] + 1] += numbered.sizes[value]
        change[at + 1] -= numbered.sizes[value]
    crossing = np.array(list(accumulate(change)), np.float64)
    stored = list(
        accumulate(numbered.bytes_of(read_later.intersection(numbered.variants[k].outputs)) for k in plain[:turn])
    )
    if not stored or not stored[-1]:
        return
    # Encodings are small, and a token that was dropped would have its op run again before the boundary.
    kept = {v for k in plain if numbered.optional[numbered.variants[k].op] for v in numbered.variants[k].outputs}
    kept |= {value for value in made if not numbered.sizes[value]}
    counts = sorted({round(count) for count in np.geomspace(2, max(2 * len(plain) ** 0.5, 2), 6)})
    counts.sort(key=lambda count: abs(math.log(count**2 / turn)))
    for tried, (count, shrinking) in enumerate(product(counts, (True, False))):
        if clock and not clock.allows(2 * STEP_S * len(plain)) and tried:
            return
        cuts = _cuts(stored, crossing, count, shrinking)
        segment = np.searchsorted(cuts, np.arange(turn + 1), side="right").tolist()
        inner = {v for v, at in made.items() if at < turn and segment[at] == segment[last_read.get(v, at)]}
        if (plan := _with_dropped(numbered, plain, turn, inner - kept)) is not None:
            yield plan


def _cuts(stored: list[int], crossing: np.ndarray, count: int, shrinking: bool) -> list[int]:
    """Near equal shares of what backward reads, at the narrowest places.

    Later segments run backward while more checkpoints are held, so `shrinking` gives them less.
    """
    shares = np.linspace(0, 1, 4 * count + 1)
    marks = np.searchsorted(stored, stored[-1] * (1 - (1 - shares) ** 1.6 if shrinking else shares))
    windows = ((marks[at - 1], marks[at + 1] + 1) for at in range(4, 4 * count, 4))
    return sorted({int(low + crossing[low:high].argmin()) for low, high in windows})


def _with_dropped(numbered: NumberedProblem, plain: Plan, turn: int, dropped: set[int]) -> Plan | None:
    builder = Builder(numbered)
    for at, k in enumerate(plain):
        if at == turn:
            builder.drop(dropped)
        if not builder.run(k):
            return None
    return builder.finish()


def best_seed(numbered: NumberedProblem, budget_bytes: int, clock: Clock | None = None) -> Plan | None:
    """The best of the direct plans, which may still be over the budget."""
    plain = plain_plan(numbered)
    if not plain:
        return plain
    if budget_bytes and numbered.peak(quick := swap_variants(numbered, plain, fastest)) <= budget_bytes:
        return quick
    plans = (swap_variants(numbered, plan, leanest) for plan in chain([plain], segmented(numbered, plain, clock)))
    return min(plans, key=lambda plan: numbered.rank(plan, budget_bytes))
