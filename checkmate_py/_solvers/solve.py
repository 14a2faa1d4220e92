"""The ways into the solvers."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .._core.budget import Budget, parse_budget
from .._core.errors import CheckmateError, brief
from .._core.problem import Problem, Step
from .._core.simulator import Replay, simulate
from .._core.solution import INFEASIBLE, Solution
from .bounds import least_peak
from .ilp.backends import check_backend
from .numbered import NumberedProblem
from .own import checked_name, is_own, leanest_answer, solve_own
from .refusal import Unsolved, unrestricted
from .settings import Settings, read_settings
from .solving import INTEGER_PROGRAMS, Solving, eager_plan, run
from .task import SOLVERS
from .time_limit import one_time_limit

log = logging.getLogger("checkmate_py")


def solve(problem: Problem, budget: int | float | str, **options: Any) -> Solution:
    """The fastest schedule that is found for `problem` within `budget`.

    The options are solver, time_limit, seed, work, margin, without, backend, write_model, mem_slots and
    common_nodes. `solver` is a name, or a function `(problem, budget_bytes, time_limit)` that returns steps.
    docs/solvers.md describes them.
    """
    if not isinstance(problem, Problem):
        raise CheckmateError(f"Expected a Problem, found {brief(problem)}. Read a file with checkmate_py.load_problem.")
    asked, settings = parse_budget(budget), check_settings(options)
    with one_time_limit(settings):
        try:
            return warn_if_fallback(solve_with(problem, asked, settings))
        except Unsolved as error:
            shortfall = replace(error.shortfall, is_given_in_bytes=asked.kind == "bytes")
        freer, changes = unrestricted(settings)
        if changes and shortfall.status != INFEASIBLE:
            least = run(problem, freer, Solving.least_budget)
            shortfall = replace(shortfall, otherwise=(" and ".join(changes), least))
    raise shortfall.refusal()


def warn_if_fallback(solution: Solution) -> Solution:
    if solution.is_fallback:
        log.warning(
            "The solver %s found no schedule%s. A simple plan that fits stands in for it.",
            solution.solver, " within the time limit" * solution.ran_out_of_time,
        )  # fmt: skip
    return solution


def check_settings(options: dict[str, Any]) -> Settings:
    if callable(function := options.get("solver")):
        settings = replace(read_settings(options | {"solver": checked_name(function)}), function=function)
    elif is_own(settings := read_settings(options)):
        raise CheckmateError(f"There is no solver {brief(settings.solver)}. Choose from: {', '.join(SOLVERS)}.")
    if settings.write_model and settings.solver not in INTEGER_PROGRAMS:
        raise CheckmateError(
            f"The solver {settings.solver} has no one program to write. These do: {', '.join(INTEGER_PROGRAMS)}."
        )
    check_backend(settings.backend)
    return settings


def solve_with(problem: Problem, budget: Budget, settings: Settings, start: Sequence[Step] = ()) -> Solution:
    """`start` is a schedule that is known to fit."""
    if is_own(settings):
        return solve_own(problem, budget, settings)
    return run(problem, settings, lambda solving: solving.solve(budget, start))


def leanest_steps(problem: Problem, settings: Settings) -> tuple[Step, ...]:
    """The solver's floor: its steps with the lowest peak, which are the same in every run."""
    if is_own(settings):
        return leanest_answer(problem, settings).steps
    return run(problem, settings, lambda solving: solving.numbered.steps(solving.lean()))


def could_fit(problem: Problem, budget_bytes: int) -> bool:
    """False if some op does not fit even on its own."""
    return least_peak(NumberedProblem(problem)) <= budget_bytes


def eager_cost(problem: Problem) -> Replay:
    """The cost of the given order with everything kept, and each op's first variant that can run."""
    numbered = NumberedProblem(problem)
    return simulate(problem, numbered.steps(eager_plan(numbered)))


def eager_peak_bytes(problem: Problem) -> int:
    """What a share is a share of."""
    return problem.eager_peak_bytes or eager_cost(problem).peak_bytes
