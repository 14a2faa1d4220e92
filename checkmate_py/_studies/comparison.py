"""Every solver at every budget, on one problem. For a problem file it needs no torch."""

import logging
import numbers
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import replace
from typing import Any

import joblib

from .._core.budget import Budget, parse_budget, warn_if_like_a_percentage
from .._core.errors import CheckmateError, brief
from .._core.fields import read_as, read_flag
from .._core.problem import Problem, problem_from_data
from .._core.schedule import FORMAT, Schedule, schedule_from_data
from .._solvers import SOLVERS, Settings, check_settings, eager_cost, eager_peak_bytes, solve_with
from .cells import Job, solve_cells
from .table import Comparison

log = logging.getLogger("checkmate_py")

BUDGETS = ("80%", "60%", "45%", "33%")


def compare(
    source: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budgets: Iterable[int | float | str] = BUDGETS,
    solvers: Iterable[str | Callable[..., Any]] | None = None,
    measure: bool = False,
    jobs: int | None = None,
    capture: str = "auto",
    **solver_options: Any,
) -> Comparison:
    """Solve one problem with each solver at each budget.

    source: a model, called with `args` and `kwargs`. Or a Problem, a Schedule or the path of either, after which the
        budgets and the solvers may follow without their keywords.
    solvers: names, or functions `(problem, budget_bytes, time_limit)` that return steps. By default all that ship.
    measure: also run each schedule, beside eager, per-block checkpointing and torch.compile's budget.
    jobs: how many cores to use, all by default. Cells of the solvers that ship are cached, so a second call resumes.
    """
    measure, is_stored = read_flag(measure, "measure"), isinstance(source, str | os.PathLike | Schedule | Problem)
    if solvers is not None and "solver" in solver_options:
        log.warning("`solver` is ignored beside `solvers`. Name them all in `solvers`.")
    solvers = solver_options.get("solver") if solvers is None else solvers
    if is_stored:
        budgets, solvers = _without_keywords(args, kwargs, budgets, solvers)
    every, asked = _settings(solvers, solver_options), [parse_budget(budget) for budget in _listed(budgets)]
    if not every or not asked or any(budget.kind == "auto" for budget in asked):
        raise CheckmateError("compare needs at least one solver, and budgets as bytes, sizes, shares or 'min'.")
    if jobs is not None and (not isinstance(jobs, numbers.Integral) or isinstance(jobs, bool) or jobs < 1):
        raise CheckmateError(f"`jobs` must be a positive number of cores, found {brief(jobs)}.")
    if is_stored:
        if measure:
            raise CheckmateError("A problem has no model to run. Pass the model, or leave out `measure`.")
        problem = _stored_problem(source)
    else:
        from .contest import Contest

        for budget in asked:
            warn_if_like_a_percentage(budget)
        contest = Contest(source, args, kwargs, capture)
        problem = contest.problem
    origin, peak_bytes = problem.origin, eager_peak_bytes(problem)
    eager_time = origin.eager_time_s if origin and origin.rewrites else eager_cost(problem).time

    def least() -> int:
        return solve_with(problem, Budget("min"), Settings(time_limit=0.01)).budget_bytes

    in_bytes = (budget.in_bytes(peak_bytes) for budget in asked)
    sizes = dict.fromkeys(least() if nbytes is None else max(nbytes, 1) for nbytes in in_bytes)
    wanted = [Job(settings, nbytes) for settings in every for nbytes in sizes]
    cells = solve_cells(problem, wanted, int(jobs or joblib.cpu_count()), eager_time)
    cells = contest.measured(cells) if measure else cells
    plain = tuple(int(budget.amount) for budget in asked if budget.kind == "bytes")
    return Comparison(problem.name, peak_bytes, tuple(cells), plain, tuple(origin.rewrites if origin else ()))


def _listed(given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) else [given]


def _without_keywords(args: Any, kwargs: Any, budgets: Any, solvers: Any) -> tuple[Any, Any]:
    """A problem takes no arguments, so those in their places are its budgets and its solvers."""
    if budgets is BUDGETS and _is_given(args) and not hasattr(args, "requires_grad"):
        args = _listed(args)
        if all(isinstance(each, str | numbers.Real) for each in args):
            budgets, args = args, ()
    if solvers is None and _is_given(kwargs) and not isinstance(kwargs, Mapping):
        solvers, kwargs = kwargs, None
    if _is_given(args) or _is_given(kwargs):
        log.warning("A problem takes no `args` or `kwargs`, and ignores them. Pass budgets and solvers by name.")
    return budgets, solvers


def _is_given(argument: Any) -> bool:
    return argument is not None and (not isinstance(argument, Sized) or len(argument) > 0)


def _settings(solvers: Any, options: dict[str, Any]) -> list[Settings]:
    """Functions that share a name are numbered."""
    listed = list(SOLVERS) if solvers is None else _listed(solvers)
    if not all(isinstance(solver, str) or callable(solver) for solver in listed):
        raise CheckmateError(f"`solvers` must be a list of names or functions, found {brief(solvers)}.")
    every, counts = [], Counter[str]()
    for solver in {solver if isinstance(solver, str) else id(solver): solver for solver in listed}.values():
        settings = check_settings(options | {"solver": solver})
        counts[name := settings.solver] += 1
        every.append(replace(settings, solver=f"{name} ({counts[name]})") if counts[name] > 1 else settings)
    return every


def _stored_problem(source: Any) -> Problem:
    """With a schedule, a share is of the peak that its own budget was a share of."""

    def parse(data: Any) -> Problem | Schedule:
        is_schedule = isinstance(data, dict) and data.get("format") == FORMAT
        return schedule_from_data(data) if is_schedule else problem_from_data(data)

    stored = source if isinstance(source, Problem | Schedule) else read_as(source, parse)
    return stored if isinstance(stored, Problem) else replace(stored.problem, eager_peak_bytes=stored.eager_peak_bytes)
