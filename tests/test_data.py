"""The stored files, and the scripts that write them."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import checkmate_py as cm

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "solvers").glob("[a-z]*.py")))
def test_each_script_has_a_problem_and_a_schedule_that_still_open(name, tmp_path):
    problem, schedule = cm.load_problem(ROOT / "data" / f"{name}.json"), cm.load(ROOT / "data" / f"{name}.pkl")
    assert cm.simulate(schedule.problem, schedule.steps).peak_bytes == schedule.peak_bytes < schedule.eager_peak_bytes
    assert problem == schedule.problem and problem.origin == schedule.problem.origin
    assert cm.solve(problem, "200%", solver="keep-all").budget_bytes == 2 * schedule.eager_peak_bytes
    schedule.save(tmp_path / "again.json")
    assert cm.load(tmp_path / "again.json") == schedule


def test_the_data_stays_small():
    assert sum(path.stat().st_size for path in (ROOT / "data").iterdir()) < 5 * 10**6


def test_a_script_writes_the_problem_that_its_schedule_solves(tmp_path):
    flags = "--input 2x3x32x32 --input 2x32x32:int64 --exact --budget 110% --time-limit 0.1 --folder"
    subprocess.run([sys.executable, "solvers/unet.py", *flags.split(), tmp_path], cwd=ROOT, check=True)
    problem, schedule = cm.load_problem(tmp_path / "unet.json"), cm.load(tmp_path / "unet.pkl")
    assert problem == schedule.problem and problem.origin == schedule.problem.origin
    assert (schedule.model, schedule.exact, schedule.inputs[0].shape) == (
        "benchmarks/workloads.py:unet", True, (2, 3, 32, 32),
    )  # fmt: skip
    assert cm.solve(problem, "110%", solver="keep-all").budget_bytes == schedule.budget_bytes


@pytest.mark.long
def test_each_stored_schedule_has_a_command_and_one_is_tried():
    listed = re.findall("^checkmate-py run .*", (ROOT / "data" / "README.md").read_text(), re.MULTILINE)
    commands = {words[3]: words for words in map(shlex.split, listed)}
    assert {name: words[2] for name, words in commands.items()} == {
        f"data/{path.name}": cm.load(path).model for path in (ROOT / "data").glob("*.pkl")
    }
    command = [sys.executable, "-m", "checkmate_py", *commands["data/unet.pkl"][1:], "--steps=1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "within the budget" in done.stdout, done.stderr
