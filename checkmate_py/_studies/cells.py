"""Solves the cells of a comparison: from the cache where that is sound, and else in parallel."""

import logging
import multiprocessing
import os
import time
from collections.abc import Iterator
from concurrent.futures import as_completed
from dataclasses import replace
from typing import Any, NamedTuple

from joblib.externals import loky

from .._core import disk_cache
from .._core.budget import Budget
from .._core.errors import CheckmateError
from .._core.fields import Fields
from .._core.problem import Problem, problem_to_data
from .._core.progress import phase
from .._core.solution import NOT_FOUND, solution_from_data, solution_to_data
from .._core.version import __version__
from .._solvers import Settings, Unsolved, identity_of, is_own, solve_with, warm_up
from .table import FAILED, OUT_OF_TIME, Cell

Data = dict[str, Any]

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")


class Job(NamedTuple):
    settings: Settings
    budget_bytes: int


def solve_cells(problem: Problem, jobs: list[Job], cores: int, eager_time: float) -> list[Cell]:
    """`auto` uses two cores for each cell, and the others one. The user's own solvers come last, as they may crash."""
    without_lines = replace(problem, ops=tuple(replace(op, line="") for op in problem.ops))
    digest = disk_cache.digest(problem_to_data(without_lines), __version__)
    solvers = {job: identity_of(job.settings) for job in jobs}
    keys = {job: disk_cache.digest(digest, solver, job.budget_bytes) for job, solver in solvers.items() if solver}
    found = {job: data for job, key in keys.items() if (data := disk_cache.read("comparisons", key))}
    groups: dict[tuple[bool, str], list[Job]] = {}
    for job in (job for job in jobs if job not in found):
        is_apart = is_own(job.settings) or job.settings.solver == "auto"
        groups.setdefault((is_own(job.settings), job.settings.solver * is_apart), []).append(job)
    with phase("Comparing", len(jobs), "cells") as bar:
        bar.update(len(found))
        for (_, name), group in sorted(groups.items()):
            workers = min(cores // 2 if name == "auto" else cores, len(group))
            for job, data in _solved(problem, group, workers, cores):
                if job in keys and data["status"] != FAILED:
                    disk_cache.write("comparisons", keys[job], data)
                found[job] = data
                bar.update()
    return [_cell(problem, job, found[job], eager_time or 1.0) for job in jobs]


def _solved(problem: Problem, jobs: list[Job], workers: int, cores: int) -> Iterator[tuple[Job, Data]]:
    """The processes are new ones. Those of an earlier call would still have the code that they imported then."""
    if workers <= 1 or multiprocessing.current_process().daemon:  # which may start none
        yield from ((job, _solve(problem, job)) for job in jobs)
        return
    threads = {name: os.environ.get(name, str(cores // workers)) for name in _THREAD_LIMITS}
    pool = loky.ProcessPoolExecutor(workers, initializer=_without_progress, env=threads)
    try:
        running = {pool.submit(_solve, problem, job): job for job in jobs}
        for future in as_completed(running):
            if isinstance(error := future.exception(), Exception):
                cause = str(error).partition("\n")[0]
                note = f"it could not run in another process, which jobs=1 avoids. {cause}"
                yield running[future], {"status": FAILED, "note": note}
            else:
                yield running[future], future.result()
    finally:
        pool.shutdown(kill_workers=True)


def _without_progress() -> None:
    """The caller shows that of the whole comparison."""
    logging.getLogger("checkmate_py").setLevel(logging.WARNING)


def _solve(problem: Problem, job: Job) -> Data:
    if not is_own(job.settings):
        warm_up()
    began = time.perf_counter()
    try:
        data = solution_to_data(solve_with(problem, Budget("bytes", job.budget_bytes), job.settings))
    except Unsolved as refusal:
        smallest = f"the smallest budget found is {refusal.smallest} bytes"
        note = f"{refusal.shortfall.verdict} within the budget" if is_own(job.settings) else smallest
        data = {"status": refusal.status, "note": note, "ran_out_of_time": refusal.shortfall.ran_out_of_time}
    except Exception as error:  # one cell's failure must not lose the others
        data = {"status": FAILED, "note": str(error) if isinstance(error, CheckmateError) else repr(error)}
    return data | {"solve_s": time.perf_counter() - began}


def _cell(problem: Problem, job: Job, data: Data, eager_time: float) -> Cell:
    """A plan that only stands in for the solver's is no result of that solver."""
    is_late = data.get("ran_out_of_time", False)
    note = data.get("note", "it ran out of time" * is_late)
    cell = Cell(job.settings.solver, job.budget_bytes, data["status"], solve_s=data.get("solve_s"), note=note)
    cell = replace(cell, ran_out_of_time=is_late)
    if data.get("is_fallback") or cell.status == NOT_FOUND:
        return replace(cell, status=OUT_OF_TIME if is_late else NOT_FOUND)
    if "steps" not in data:
        return cell
    solution = replace(solution_from_data(Fields(data, "A cached cell")), problem=problem)
    cell = replace(cell, time_share=solution.time / eager_time, lower_bound_share=solution.lower_bound / eager_time)
    return replace(cell, peak_bytes=solution.peak_bytes, solution=solution)
