"""Files that say what they were planned for, and solvers and steps from elsewhere."""

import dataclasses
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from test_cli import cli  # noqa: F401

import checkmate_py as cm

ROOT = Path(__file__).parents[2]

SOLVER_FILE = """
import checkmate_py as cm

def mine(problem, budget_bytes, time_limit):
    return cm.solve(problem, budget_bytes, solver="dtr").steps
"""


@pytest.mark.parametrize("other", ["my_nets.py:tokens", "my_nets.py:bare --input 256x16 --input 4", "my_nets.py:wrong"])
def test_any_other_model_is_told_what_the_schedule_is_for(cli, other):  # noqa: F811
    assert cli("solve my_nets:with_inputs --budget 70% --time-limit 0.1 -o s.pkl")[0] == 0
    code, output = cli(f"run {other} s.pkl")
    assert (code, output.count("the model 'my_nets:with_inputs', of the class 'Sequential', with the inputs")) == (2, 1)


def test_the_model_that_a_file_names_is_never_loaded(cli, tmp_path):  # noqa: F811
    (tmp_path / "trap.py").write_text("open('sprung', 'w')")
    cli("solve my_nets:with_inputs --budget 70% --time-limit 0.1 -o s.pkl")
    dataclasses.replace(cm.load("s.pkl"), model="trap.py:net").save("s.pkl")
    for line in ("run my_nets:with_inputs s.pkl --steps 1", "report s.pkl", "compare s.pkl --solvers gist --jobs 1"):
        assert cli(line)[0] == 0
    assert "trap.py:net" in (tmp_path / "s.html").read_text() and not (tmp_path / "sprung").exists()


def test_steps_from_another_program_run_beside_their_problem(cli, tmp_path):  # noqa: F811
    assert cli("export my_nets:with_inputs -o p.json")[0] == 0
    solution = cm.solve(cm.load_problem("p.json"), "70%", solver="dtr")
    for data in (solution.steps, {"steps": solution.steps, "solver": "<mine>", "budget": solution.budget_bytes}):
        (tmp_path / "steps.json").write_text(json.dumps(data))
        code, output = cli("run my_nets:with_inputs steps.json --problem p.json --check --steps 1")
        assert (code, "within the budget" in output) == (0, True)
        assert "--problem" in cli("run my_nets:with_inputs steps.json")[1]
    assert cli("report steps.json --problem p.json")[0] == 0
    page = (tmp_path / "steps.html").read_text()
    assert "&lt;mine&gt;" in page and "my_nets:with_inputs" in page
    for line, fault in (
        ("report steps.json --problem p.json --budget 50%", "is the first that passes it"),
        ("report steps.json --problem chain.json", "do not solve the problem 'test'. Step 0"),
        ("report steps.json --budget 50%", "with --problem"),
    ):
        code, output = cli(line)
        assert (code, fault in output) == (2, True), output


def test_a_solver_is_named_as_a_model_is(cli, tmp_path):  # noqa: F811
    (tmp_path / "my_solver.py").write_text(SOLVER_FILE)
    assert "mine: " in cli("solve-problem chain.json --budget 600 --solver my_solver.py:mine")[1]
    assert "(mine: " in cli("solve my_nets:with_inputs --budget 70% --solver my_solver:mine")[1]
    assert cli("compare chain.json --budgets 800 700 --solvers my_solver.py:mine --jobs 2 -o t.csv")[0] == 0
    assert (tmp_path / "t.csv").read_text().count("mine,") == 2 and "failed" not in (tmp_path / "t.csv").read_text()
    for flags, fault in (("my_solver.py:other", "no function"), ("my_solver.py:mine -o my_solver.py", "the input")):
        code, output = cli(f"solve-problem chain.json --budget 600 --solver {flags}")
        assert (code, fault in output) == (2, True)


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
    listed = [
        line for line in (ROOT / "data" / "README.md").read_text().splitlines() if line.startswith("checkmate-py run")
    ]
    commands = {words[3]: words for words in map(shlex.split, listed)}
    assert {name: words[2] for name, words in commands.items()} == {
        f"data/{path.name}": cm.load(path).model for path in (ROOT / "data").glob("*.pkl")
    }
    command = [sys.executable, "-m", "checkmate_py", *commands["data/unet.pkl"][1:], "--steps=1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "within the budget" in done.stdout, done.stderr
