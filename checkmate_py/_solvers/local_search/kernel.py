"""The annealing loop."""

import math
from typing import Any

from ..._core.jit import jit
from . import tables as T
from .compiler import compiled
from .moves import try_move
from .repair import below
from .sequence import gather, refresh, spread, summed_excess, undo
from .tables import Tables, as_pointers

# The peak alone cannot tell one place over the budget from ten, so the other places count a little.
_SUM_SHARE = 0.1
# Being over at all costs this share of the budget, or an excess of a few bytes would never be worth mending.
_ENTRY_SHARE = 0.001
_FITTING_SHARE = 0.3
_WEIGHT_FACTOR = 1.1


@compiled
def _excess(t: Tables) -> float:
    refresh(t)
    over = t.highest[1] - t.ints[T.BUDGET]
    return over + _SUM_SHARE * summed_excess(t) + _ENTRY_SHARE * t.ints[T.BUDGET] if over > 0 else 0.0


@compiled
def _is_best(t: Tables) -> bool:
    peak, best_peak = max(t.highest[1], t.ints[T.BUDGET]), max(t.ints[T.BEST_PEAK], t.ints[T.BUDGET])
    return peak < best_peak or (peak == best_peak and t.floats[T.TIME] < t.floats[T.BEST_TIME] * (1 - 1e-10))


@compiled
def _record(t: Tables) -> None:
    refresh(t)
    if _is_best(t):
        t.ints[T.BEST_LENGTH] = gather(t, t.best)
        t.ints[T.BEST_PEAK], t.floats[T.BEST_TIME] = t.highest[1], t.floats[T.TIME]


@compiled
def _epoch(t: Tables, moves: int, temperature: float) -> int:
    """Returns after how many of the moves the sequence was within the budget."""
    weight, excess, fitting, next_record = t.floats[T.WEIGHT], _excess(t), 0, 0
    for move in range(moves):
        t.ints[T.LOG_COUNT] = t.ints[T.FAILED] = 0
        time = t.floats[T.TIME]
        allowed = time + weight * excess - temperature * math.log((below(t, 2**30) + 1) / 2**30)
        relieve = excess > 0 and below(t, 3) == 0
        if relieve:
            refresh(t)
        accepted, new_excess = False, 0.0
        # A move that fails only for memory gets a second one: that is how one kept value is traded for another.
        for _ in range(2):
            if not try_move(t, relieve) or t.floats[T.TIME] > allowed:
                break
            new_excess = _excess(t)
            accepted = t.floats[T.TIME] + weight * new_excess <= allowed
            if accepted or t.floats[T.TIME] >= time:
                break
            relieve = True
        if accepted:
            excess = new_excess
            if move >= next_record and _is_best(t):
                _record(t)
                next_record = move + t.ints[T.BLOCKS] // 8  # copying is linear, so long sequences do it less often
        else:
            undo(t)
            t.floats[T.TIME] = time
        fitting += excess == 0
    _record(t)
    return fitting


@jit(error_model="numpy")
def anneal(addresses: Any, epochs: int, moves: int, temperature: float, cooling: float) -> None:
    """Continue from `current`. The price of an excess byte adapts, to keep the search at the edge of the budget."""
    t = as_pointers(addresses)
    for _ in range(epochs):
        spread(t)
        _record(t)
        fits_often = _epoch(t, moves, temperature) > _FITTING_SHARE * moves
        weight = t.floats[T.WEIGHT] * (1 / _WEIGHT_FACTOR if fits_often else _WEIGHT_FACTOR)
        t.floats[T.WEIGHT] = min(max(weight, t.floats[T.LEAST_WEIGHT]), t.floats[T.MOST_WEIGHT])
        t.ints[T.LENGTH] = gather(t, t.current)
        temperature *= cooling
