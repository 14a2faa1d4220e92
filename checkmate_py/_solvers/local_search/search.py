"""One annealing chain."""

from collections.abc import Callable

from ..._core.problem import Op, Problem, Variant
from ..numbered import NumberedProblem, Plan
from . import tables as T
from .kernel import anneal

_LEAST_EPOCH = 500
_SETUP_S = 8e-6  # for each variant
_MOVES_PER_CALL = 40_000  # some tens of milliseconds, after which the caller may stop the search


class Search:
    """Holds the best plan seen: the fastest within the budget or, until one fits, the one with the lowest peak."""

    def __init__(self, numbered: NumberedProblem, plan: Plan, budget_bytes: int, seed: int) -> None:
        self._tables = t = T.make_tables(numbered, plan)
        self._addresses = T.addresses_of(t)
        self._step_time = sum(min(numbered.variants[k].time for k in group) for group in numbered.of_op) / len(
            numbered.of_op
        )
        self._step_time = self._step_time or float(t.time.max()) or 1.0
        self._epoch = min(max(_LEAST_EPOCH, 2 * len(numbered.of_op)), _MOVES_PER_CALL)
        t.ints[T.RANDOM] = (seed * 0x9E3779B97F4A7C15 + 1) % 2**63
        t.ints[T.BUDGET] = budget_bytes
        t.ints[T.BEST_PEAK], t.floats[T.BEST_TIME] = numbered.peak(plan), numbered.time(plan)
        t.ints[T.LENGTH] = t.ints[T.BEST_LENGTH] = len(plan)
        t.current[: len(plan)] = t.best[: len(plan)] = plan
        self._byte_price = self._step_time * len(numbered.of_op) / max(budget_bytes, 1)
        t.floats[[T.WEIGHT, T.LEAST_WEIGHT, T.MOST_WEIGHT]] = [self._byte_price * f for f in (0.1, 1e-4, 100)]

    @property
    def best(self) -> Plan:
        return self._tables.best[: self._tables.ints[T.BEST_LENGTH]].tolist()

    @property
    def best_peak(self) -> int:
        return int(self._tables.ints[T.BEST_PEAK])

    @property
    def best_time(self) -> float:
        return float(self._tables.floats[T.BEST_TIME])

    def start_over(self, budget_bytes: int) -> None:
        """Goes on from where it is. The next plan takes the best one's place, however it ranks."""
        self.aim_at(budget_bytes)
        self._tables.ints[T.BEST_PEAK] = T.FAR

    def aim_at(self, budget_bytes: int) -> None:
        self._tables.ints[T.BUDGET] = budget_bytes

    def price_excess(self, time_per_byte: float) -> None:
        """Start from this price, in a search that is too short to find its own."""
        self._tables.floats[[T.WEIGHT, T.MOST_WEIGHT]] = time_per_byte, 100 * time_per_byte

    def cool(self, moves: int, hot: float, cold: float, hurry: Callable[[], float]) -> None:
        """Anneal from `hot` to `cold`, given as shares of an average op's time.

        `hurry` says how far the cooling must have come by now, from 0 to 1; at 1 it stops.
        """
        epochs = max(moves // self._epoch, 1)
        cooling = (cold / hot) ** (1 / epochs)
        done = 0.0
        while (done := max(done, hurry() * epochs)) < epochs:
            count = max(min(_MOVES_PER_CALL // self._epoch, int(epochs - done)), 1)
            anneal(self._addresses, count, self._epoch, self._step_time * hot * cooling**done, cooling)
            done += count


def setup_s(numbered: NumberedProblem) -> float:
    """What it usually takes to make a `Search`."""
    return _SETUP_S * len(numbered.variants)


def compile_search() -> None:
    """Load the compiled search, or compile it if this installation has not yet."""
    numbered = NumberedProblem(Problem("", {}, (), (Op("", (Variant("", (), (), 1.0),)),)))
    Search(numbered, [0], 1, seed=0).cool(1, 1, 1, lambda: 0)
