"""What a comparison's cells say, and where they come from."""

import csv
import importlib
import io
import multiprocessing
import os
import threading
import time
from dataclasses import replace

import numpy
import pytest
from checks import QUICK
from graphs import chain
from models import Scored, perceptron, table

import checkmate_py as cm
from checkmate_py._solvers import SOLVERS, auto, identity
from checkmate_py._solvers.task import Outcome, OutOfTime
from checkmate_py._studies import cells

SOLVER_FILE = """
import checkmate_py as cm

def mine(problem, budget_bytes, time_limit):
    return cm.solve(problem, budget_bytes, solver={!r})
"""


def test_functions_run_in_other_processes_under_their_names(empty_cache):
    def telling(problem, budget_bytes, time_limit):
        raise ValueError(os.getpid())

    lambdas = [lambda problem, nbytes, _, name=name: cm.solve(problem, nbytes, solver=name) for name in ("dtr", "gist")]
    found = cm.compare(problem := chain(8), budgets=[900, 600], solvers=[telling, *lambdas, "dtr"], jobs=2).cells
    assert [cell.method for cell in found[::2]] == ["telling", "<lambda>", "<lambda> (2)", "dtr"]
    assert (
        found[0].status == "failed" and found[0].note.startswith("ValueError") and str(os.getpid()) not in found[0].note
    )
    assert found[3].steps == found[7].steps and cm.simulate(problem, found[3]).peak_bytes == found[3].peak_bytes == 600
    assert (found[5].status, found[5].steps) == ("not-found", ())


def test_a_function_that_was_edited_gives_new_cells(empty_cache, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    for name, status in (("keep-all", "not-found"), ("dtr", "optimal")):
        (tmp_path / "edited.py").write_text(SOLVER_FILE.format(name))
        importlib.invalidate_caches()
        mine = importlib.reload(importlib.import_module("edited")).mine
        assert [cell.status for cell in cm.compare(chain(8), [800, 700], [mine], jobs=2).cells] == [status] * 2


def test_a_function_that_cannot_travel_or_that_crashes_loses_no_other_cell(empty_cache):
    lock = threading.Lock()
    found = cm.compare(chain(4), [500, 400], [lambda *_: lock.locked(), lambda *_: os._exit(1), "dtr"], jobs=2).cells
    assert all(cell.status == "failed" and "jobs=1" in cell.note for cell in found[:4])
    assert all(cell.steps for cell in found[4:])


def test_cells_of_a_shipped_solver_go_stale_with_its_code(empty_cache, monkeypatch):
    solved, solve_with = [], cells.solve_with
    monkeypatch.setattr(cells, "solve_with", lambda *given: solved.append(1) or solve_with(*given))

    def solves():
        solved.clear()
        assert cm.compare(chain(8), 600, "dtr").cells[0].steps
        return len(solved)

    assert (solves(), solves()) == (1, 0)
    monkeypatch.setattr(identity, "_SOURCE", "edited")
    assert (solves(), solves()) == (1, 0)
    monkeypatch.setitem(SOLVERS, "dtr", replace(SOLVERS["dtr"]))
    assert (solves(), solves()) == (1, 1)


@pytest.mark.parametrize("solver", ["checkmate", "checkmate-lp", "monet"])
def test_a_program_without_an_answer_in_time_has_no_figure(solver, caplog):
    comparison = cm.compare(chain(100), "40%", solver, time_limit=1e-6)
    (cell,) = comparison.cells
    assert (cell.status, cell.time_share, cell.steps, cell.ran_out_of_time) == ("out-of-time", None, (), True)
    assert "out-of-time" in str(comparison)
    solution = cm.solve(chain(100), "40%", solver=solver, time_limit=1e-6)
    assert solution.is_fallback and solution.ran_out_of_time and "stands in for it" in caplog.text


def test_a_direct_solver_that_is_cut_short_says_so(monkeypatch):
    def giving_up(task):
        raise OutOfTime

    def hurried(task):
        assert not task.clock.allows(1e9)
        return Outcome(task.floor())

    for run, status in ((giving_up, "out-of-time"), (hurried, "feasible")):
        monkeypatch.setitem(SOLVERS, "dtr", replace(SOLVERS["dtr"], run=run))
        (cell,) = cm.compare(chain(12), 900, "dtr").cells
        assert (cell.status, cell.ran_out_of_time) == (status, True)


def test_a_late_answer_has_a_star_and_a_timely_one_none():
    def slow(problem, budget_bytes, time_limit):
        time.sleep(time_limit)
        return cm.solve(problem, budget_bytes, solver="keep-all")

    found = cm.compare(chain(4), 500, [slow, "keep-all"], time_limit=0.05)
    assert str(found).count("1.000*") == 1 and "* ran out of time" in str(found)
    assert [row["ran_out_of_time"] for row in csv.DictReader(io.StringIO(found.csv()))] == ["True", "False"]


@pytest.mark.parametrize(
    "call",
    [
        lambda: cm.compare(chain(9), ["100%", "50%"], solver="rotor", jobs=1),
        lambda: cm.compare(chain(9), numpy.array([1000, 500]), ["rotor"], jobs=numpy.int64(1)),
        lambda: cm.compare(chain(9), budgets=numpy.linspace(1, 0.5, 2), solvers=numpy.array(["rotor"]), jobs=1),
        lambda: cm.compare(chain(9), range(1000, 0, -500), solvers="rotor", jobs=1),
    ],
)
def test_budgets_and_solvers_as_people_give_them(call, caplog):
    assert [(cell.method, cell.budget_bytes) for cell in call().cells] == [("rotor", 1000), ("rotor", 500)]
    assert not caplog.text


def test_a_wrong_budget_is_refused_without_its_keyword_too():
    with pytest.raises(cm.CheckmateError, match="Cannot read the budget 0"):
        cm.compare(chain(2), range(0, 900, 300))


def test_a_worker_of_the_users_pool_can_compare(empty_cache, monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    assert all(cell.steps for cell in cm.compare(chain(4), [500, 400], "dtr", jobs=2).cells)


def test_a_schedule_and_a_path_are_sources_and_a_cell_can_be_run(tmp_path):
    model, x = Scored(perceptron(8)), table(4096)
    (schedule := cm.plan(model, x, budget="60%", time_limit=QUICK)).save(tmp_path / "s.pkl")
    replace(schedule.problem, eager_peak_bytes=schedule.eager_peak_bytes).save(tmp_path / "p.json")
    for source in (schedule, tmp_path / "s.pkl", str(tmp_path / "p.json")):
        (cell,) = cm.compare(source, "60%", "dtr").cells
        assert cell.budget_bytes == schedule.budget_bytes
    assert cm.verify(cm.optimize(model, schedule=cell.solution), x).ok and cm.schedules(model)[0].steps == cell.steps


def test_auto_has_the_others_bound_even_if_its_own_program_gets_no_time(monkeypatch):
    monkeypatch.setattr(auto, "tighten", lambda *_: None)
    ours, theirs = (cm.solve(chain(250), "33%", solver=solver) for solver in ("auto", "dtr"))
    assert ours.lower_bound >= theirs.lower_bound > 600
