"""Quick answers for a problem whose sizes or budget have changed since it was solved."""

from collections.abc import Collection, Sequence

from .._core.problem import Problem, Step
from .bounds import least_peak
from .families import switch_off
from .hasten import hasten_results
from .local_search import Search
from .numbered import NumberedProblem
from .plans import as_listed, fastest, keep_all
from .settings import Settings

_MOVES_PER_OP = (100, 400)  # the second round is for steps that do not fit yet
_HOT, _COLD = 0.3, 0.005


def once_each(problem: Problem, without: Collection[str]) -> list[tuple[Step, ...]]:
    """The given order with nothing dropped: with the fastest variants, and with eager's."""
    numbered = NumberedProblem(switch_off(problem, without))
    plans = (keep_all(numbered, prefer) for prefer in (fastest, as_listed))
    return list(dict.fromkeys(numbered.steps(plan) for plan in plans if plan))


def adjust(problem: Problem, budget_bytes: int, start: Sequence[Step], settings: Settings) -> tuple[Step, ...] | None:
    """The fastest steps within the budget that a short search finds from `start`. None if it finds none.

    The search has a fixed length, so that a run which meets the same shapes again takes the same steps.
    """
    numbered = NumberedProblem(switch_off(problem, settings.without))
    if least_peak(numbered) > budget_bytes or not {variant.step for variant in numbered.variants}.issuperset(start):
        return None
    if not numbered.is_valid(plan := numbered.plan(start)):
        return None
    search = Search(numbered, plan, budget_bytes, settings.seed)
    for moves in _MOVES_PER_OP:
        search.cool(moves * len(problem.ops), _HOT, _COLD, hurry=lambda: 0)
        if search.best_peak <= budget_bytes:
            return numbered.steps(hasten_results(numbered, search.best, budget_bytes))
    return None
