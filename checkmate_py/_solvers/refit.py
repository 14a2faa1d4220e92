"""Quick answers for a step that is under way, and cannot wait for a whole solve."""

from collections.abc import Sequence

from .._core.problem import Problem, Step
from .bounds import least_peak
from .local_search import Search
from .numbered import NumberedProblem
from .seeds import best_seed

_MOVES_PER_OP = [30, 150, 600]
_FAR = 1.2  # from this far over the budget, a fresh start may be better
_HOT, _COLD = 0.3, 0.005


def refit(problem: Problem, budget_bytes: int, start: Sequence[Step]) -> tuple[Step, ...] | None:
    """Steps within the budget, found by a short search from `start`, which is valid. None if it finds none."""
    numbered = NumberedProblem(problem)
    if least_peak(numbered) > budget_bytes:
        return None
    plan, rounds = numbered.plan(start), _MOVES_PER_OP
    if numbered.peak(plan) > _FAR * budget_bytes:
        seed = None if any(numbered.optional) else best_seed(numbered, budget_bytes)
        plan, rounds = min(plan, seed or plan, key=lambda each: numbered.rank(each, budget_bytes)), rounds[1:]
    search = Search(numbered, plan, budget_bytes, seed=0)
    for moves in rounds:
        search.cool(moves * len(problem.ops), _HOT, _COLD, hurry=lambda: 0)
        if search.best_peak <= budget_bytes:
            return numbered.steps(search.best)
    return None
