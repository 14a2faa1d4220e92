"""No test here looks at how long something takes. `benchmarks/scale.py limits` does."""

import dataclasses
import itertools

import pytest
from graphs import chain, random_problem

import checkmate_py as cm
from checkmate_py._core import progress
from checkmate_py._core.budget import Budget
from checkmate_py._solvers import SOLVERS, Settings, check_settings, one_time_limit, solve_with, unrestricted
from checkmate_py._solvers.clock import Clock, OutOfTime
from checkmate_py._solvers.numbered import NumberedProblem
from checkmate_py._solvers.plans import Builder, keep_all
from checkmate_py._solvers.task import Outcome, Task

pytestmark = pytest.mark.thorough


@pytest.fixture
def now(monkeypatch):
    """The time, which passes only when a test adds to it."""
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    return now


def replace_auto(monkeypatch, run):
    monkeypatch.setitem(SOLVERS, "auto", dataclasses.replace(SOLVERS["auto"], run=run))


def smallest(problem, **options):
    with pytest.raises(cm.BudgetTooSmall) as refusal:
        cm.solve(problem, 1, **options)
    return refusal.value.smallest


def test_only_a_given_limit_or_work_makes_the_solver_patient():
    given = ({}, {"seed": 1}, {"time_limit": 30}, {"work": 5})
    assert [check_settings(options).is_patient for options in given] == [False, False, True, True]
    assert check_settings({}) == Settings()
    for name in ("is_patient", "floor_s"):
        with pytest.raises(cm.CheckmateError, match="no option"):
            check_settings({name: 1})


def test_solves_share_one_limit_and_only_solving_uses_it(now, monkeypatch):
    given = []

    def run(task):
        task.report(1.0, 0.0)
        given.append(round(task.clock.left_s()))
        now[0] += max(task.clock.left_s(), 0)
        return Outcome(keep_all(task.numbered), lower_bound=0)

    replace_auto(monkeypatch, run)
    with one_time_limit(Settings(time_limit=10)):
        for limit in (6, 6, 6):
            with one_time_limit(Settings(time_limit=100)):
                solve_with(chain(3), Budget("share", 1), Settings(time_limit=limit))
            now[0] += 1000
    solve_with(chain(3), Budget("share", 1), Settings(time_limit=6))
    assert given == [6, 4, 0, 6]


def test_time_for_the_floor_is_held_back_until_something_fits(now, monkeypatch):
    left = []

    def run(task):
        for best_time in (float("inf"), 6.0):
            task.report(best_time, 0.0)
            left.append(task.clock.left_s())
        return Outcome(keep_all(task.numbered), lower_bound=0)

    replace_auto(monkeypatch, run)
    cm.solve(chain(3), "100%", time_limit=100)
    assert 50 < left[0] < 100 - check_settings({"time_limit": 100}).floor_s and 99 < left[1] <= 100


def test_the_advice_in_a_refusal_gets_only_the_time_that_is_left():
    settings = check_settings({"time_limit": 100, "solver": "dtr"})
    with one_time_limit(settings) as limit:
        assert unrestricted(settings)[0].floor_s == settings.floor_s
        limit.left_s = 0
        assert unrestricted(settings)[0].floor_s < 0.5


@pytest.mark.parametrize("solver", ["auto", "dtr", "griewank", "rotor", "chen-greedy"])
def test_the_smallest_budget_of_a_search_that_was_cut_short_works_on_a_far_slower_machine(solver, monkeypatch):
    problem, options = chain(1500), {"solver": solver, "time_limit": 0.1}
    least, ticks = smallest(problem, **options), itertools.count()
    monkeypatch.setattr("checkmate_py._solvers.clock.Clock.left_s", lambda self: self.deadline - 1e12 - next(ticks))
    assert cm.solve(problem, least, **options).peak_bytes <= least


@pytest.mark.parametrize("seed", range(2))
def test_a_larger_ration_never_gives_a_higher_floor(seed):
    numbered = NumberedProblem(random_problem(seed, 120), count_steps=True)
    rations = (0, 0.01, 0.03, 0.06, 0.1, 0.2, 0.4)
    for solver in SOLVERS.values():
        peaks = [numbered.peak(solver.floor(Task(numbered, 0, Clock().stopped(ration)))) for ration in rations]
        assert peaks == sorted(peaks, reverse=True)


@pytest.mark.parametrize("solver", SOLVERS)
def test_without_a_ration_a_floor_builds_only_a_few_plans(solver, monkeypatch):
    steps, run = itertools.count(), Builder.run
    monkeypatch.setattr(Builder, "run", lambda *arguments: next(steps) >= 0 and run(*arguments))
    numbered = NumberedProblem(chain(1000), count_steps=True)
    assert numbered.is_valid(SOLVERS[solver].floor(Task(numbered, 0, Clock().stopped(0))))
    assert next(steps) <= 5 * 2000


@pytest.mark.parametrize("solver", ["dtr", "rotor"])
def test_a_long_direct_solver_stops_at_the_deadline(solver):
    with pytest.raises(OutOfTime):
        SOLVERS[solver].run(Task(NumberedProblem(chain(50)), 2000, Clock(0)))


def test_the_log_gives_the_best_time_and_the_gap(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LINE_AFTER_S", 0)
    solution = cm.solve(chain(12), 900, time_limit=5)
    assert f"of 5 s allowed, best time {solution.time:g}, gap {solution.gap:.1%}\n" in capsys.readouterr().err
