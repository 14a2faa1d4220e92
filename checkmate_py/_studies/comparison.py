"""Every solver at every budget, on one problem. For a problem file it needs no torch."""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

import joblib

from .._core import disk_cache
from .._core.budget import Budget, parse_budget, warn_if_like_a_percentage
from .._core.errors import BudgetTooSmall, CheckmateError, brief
from .._core.fields import Fields, read_flag, read_names
from .._core.problem import Problem, problem_to_data
from .._core.progress import phase
from .._core.schedule import Schedule
from .._core.solution import Solution, solution_from_data, solution_to_data
from .._core.version import __version__
from .._solvers import SOLVERS, Settings, check_settings, eager_cost, eager_peak_bytes, solve_with, warm_up
from .table import FAILED, Cell, Comparison

log = logging.getLogger("checkmate_py")

BUDGETS = ("80%", "60%", "45%", "33%")


def compare(
    source: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budgets: Sequence[int | float | str] = BUDGETS,
    solvers: Sequence[str] | None = None,
    measure: bool = False,
    jobs: int | None = None,
    capture: str = "auto",
    **solver_options: Any,
) -> Comparison:
    """Solve a Problem, or a model's step on these arguments, with each solver at each budget.

    measure: also run each schedule, beside eager, per-block checkpointing and torch.compile's budget.
    jobs: how many cores to use, all by default. Finished cells are cached, so a second call resumes.
    """
    measure = read_flag(measure, "measure")
    solvers = solver_options.get("solver") if solvers is None else solvers
    names = tuple(SOLVERS) if solvers is None else read_names(solvers, "solvers")
    every = [check_settings(solver_options | {"solver": name}) for name in dict.fromkeys(names)]
    is_many = isinstance(budgets, Iterable) and not isinstance(budgets, str | bytes | Mapping)
    asked = [parse_budget(budget) for budget in (budgets if is_many else [budgets])]
    if not every or not asked or any(budget.kind == "auto" for budget in asked):
        raise CheckmateError("compare needs at least one solver, and budgets as bytes, sizes, shares or 'min'.")
    if jobs is not None and (type(jobs) is not int or jobs < 1):
        raise CheckmateError(f"`jobs` must be a positive number of cores, found {brief(jobs)}.")
    if isinstance(source, str | os.PathLike | Schedule):
        raise CheckmateError(
            f"Expected a Problem or a torch.nn.Module, found {brief(source)}. Read a file with "
            "checkmate_py.load_problem, or pass a schedule's `.problem`."
        )
    if isinstance(source, Problem):
        if any(each is not None and (not isinstance(each, Sized) or len(each)) for each in (args, kwargs)):
            log.warning("A problem takes no `args` or `kwargs`, and ignores them. Pass budgets and solvers by name.")
        if measure:
            raise CheckmateError("A problem has no model to run. Pass the model, or leave out `measure`.")
        problem = source
    else:
        from .contest import Contest

        for budget in asked:
            warn_if_like_a_percentage(budget)
        contest = Contest(source, args, kwargs, capture)
        problem = contest.problem
    plain = tuple(int(budget.amount) for budget in asked if budget.kind == "bytes")
    eager, peak_bytes = eager_cost(problem), eager_peak_bytes(problem)

    def least() -> int:
        return solve_with(problem, Budget("min"), Settings(time_limit=0.01)).budget_bytes

    in_bytes = (budget.in_bytes(peak_bytes) for budget in asked)
    sizes = dict.fromkeys(least() if nbytes is None else max(nbytes, 1) for nbytes in in_bytes)
    wanted = [(settings, nbytes) for settings in every for nbytes in sizes]
    found = dict(_solve_all(problem, wanted, jobs or joblib.cpu_count()))
    results = [_cell(*key, found[key], eager.time) for key in wanted]
    cells = contest.measured(results) if measure else [cell for cell, _ in results]
    return Comparison(problem.name, peak_bytes, tuple(cells), plain)


_Key = tuple[Settings, int]


def _solve_all(problem: Problem, wanted: list[_Key], cores: int) -> Iterator[tuple[_Key, dict[str, Any]]]:
    """`auto` uses two cores for each cell, and the others one."""
    without_lines = replace(problem, ops=tuple(replace(op, line="") for op in problem.ops))
    digest = disk_cache.digest(problem_to_data(without_lines), __version__)
    names = {key: disk_cache.digest(digest, repr(key)) for key in wanted}
    stored = {key: disk_cache.read("comparisons", name) for key, name in names.items()}
    yield from ((key, data) for key, data in stored.items() if data)
    with phase("Comparing", len(wanted), "cells") as bar:
        bar.update(sum(map(bool, stored.values())))
        for is_auto in (True, False):
            keys = [key for key in wanted if not stored[key] and (key[0].solver == "auto") == is_auto]
            workers = max(min(cores // 2 if is_auto else cores, len(keys)), 1)
            pool = joblib.Parallel(workers, return_as="generator_unordered", batch_size=1)
            for key, data in pool(joblib.delayed(_solve_one)(problem, key) for key in keys):
                if data["status"] != FAILED:
                    disk_cache.write("comparisons", names[key], data)
                bar.update()
                yield key, data


def _solve_one(problem: Problem, key: _Key) -> tuple[_Key, dict[str, Any]]:
    warm_up()
    began = time.perf_counter()
    try:
        data = solution_to_data(solve_with(problem, Budget("bytes", key[1]), key[0]))
    except BudgetTooSmall as refusal:
        data = {"status": refusal.status, "note": f"the smallest budget found is {refusal.smallest} bytes"}
    except Exception as error:  # one cell's failure must not lose the others
        data = {"status": FAILED, "note": str(error) or repr(error)}
    return key, data | {"solve_s": time.perf_counter() - began}


def _cell(settings: Settings, budget_bytes: int, data: dict[str, Any], eager: float) -> tuple[Cell, Solution | None]:
    cell = Cell(settings.solver, budget_bytes, data["status"], solve_s=data["solve_s"], note=data.get("note", ""))
    if "steps" not in data:
        return cell, None
    solution, unit = solution_from_data(Fields(data, "A cached cell")), eager or 1.0
    cell = replace(cell, time_share=solution.time / unit, lower_bound_share=solution.lower_bound / unit)
    return replace(cell, peak_bytes=solution.peak_bytes), solution
