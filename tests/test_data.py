"""The stored files pin the formats."""

from pathlib import Path

import pytest

import checkmate_py as cm

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "solvers").glob("[a-z]*.py")))
def test_each_script_has_a_problem_and_a_schedule_that_still_open(name, tmp_path):
    problem, schedule = cm.load_problem(ROOT / "data" / f"{name}.json"), cm.load(ROOT / "data" / f"{name}.pkl")
    assert cm.simulate(schedule.problem, schedule.steps).peak_bytes == schedule.peak_bytes < schedule.eager_peak_bytes
    assert cm.solve(problem, "100%", solver="keep-all").peak_bytes == pytest.approx(schedule.eager_peak_bytes, rel=0.05)
    schedule.save(tmp_path / "again.json")
    assert cm.load(tmp_path / "again.json") == schedule


def test_the_data_stays_small():
    assert sum(path.stat().st_size for path in (ROOT / "data").iterdir()) < 5 * 10**6
