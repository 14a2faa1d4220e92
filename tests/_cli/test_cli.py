import dataclasses
import io
import json
import signal
import subprocess
import sys
import time

import pytest
from graphs import chain, chain_data

import checkmate_py as cm
from checkmate_py._cli.main import _parser, main
from checkmate_py._cli.shapes import parse_input
from checkmate_py._graph import runtime

MODEL_FILE = """
import torch
from torch import nn

def bare():
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in range(8)))

def with_inputs():
    return bare(), (torch.randn(256, 16),)

def tokens():
    return nn.Sequential(nn.Embedding(9, 16), bare())

def broken():
    raise ValueError("no weights")

def wrong():
    return 3
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_nets.py").write_text(MODEL_FILE)
    (tmp_path / "chain.json").write_text(json.dumps(chain_data(8)))

    def run(line):
        return main(line.split()), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    "model", ["my_nets.py:bare --input 256x16", "my_nets:with_inputs", "my_nets.py:tokens --input 8,32:int64"]
)
def test_solve_then_run(cli, model):
    code, output = cli(f"solve {model} --budget 70% --time-limit 0.3 -o s.pkl")
    assert (code, "overhead" in output) == (0, True)
    code, output = cli(f"run {model.split()[0]} s.pkl --check --steps 1")
    assert (code, "bit for bit" in output, "(measured)" in output) == (0, True, True)


def test_solve_fused_then_run(cli, all_fused_uncompiled):
    code, output = cli("solve my_nets:with_inputs --budget 90% --fuse --time-limit 0.3 -o s.pkl")
    assert (code, "ops are fused" in output) == (0, True)
    assert cli("run my_nets:with_inputs s.pkl --check --steps 1")[0] == 0
    code, output = cli("solve my_nets:with_inputs --budget 90% --fuse --exact")
    assert (code, "cannot be had" in output) == (2, True)


@pytest.mark.parametrize(("flag", "optimizer", "copies"), [("", "adamw", 2), ("--optimizer Momentum", "momentum", 1)])
def test_solve_for_the_whole_memory_then_run(cli, flag, optimizer, copies, ambient):
    code, output = cli(f"solve my_nets:with_inputs --memory {ambient + 256 * 1024} {flag} --time-limit 0.3 -o s.pkl")
    assert (code, f"optimizer state ({optimizer})" in output) == (0, True)
    total = (schedule := cm.load("s.pkl")).total
    assert schedule.recomputed and total.state_bytes == pytest.approx(copies * total.parameter_bytes, rel=0.01)
    assert cli("run my_nets:with_inputs s.pkl --steps 1")[0] == cli("run my_nets:with_inputs s.pkl --check")[0] == 0


@pytest.mark.parametrize("limits", ["", "--budget 50% --memory 1GiB"])
def test_solve_takes_a_budget_or_a_memory(cli, limits, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli(f"solve my_nets:with_inputs {limits}")
    assert "--memory" in capsys.readouterr().err.splitlines()[-1]


def test_a_percentage_without_its_sign_is_pointed_out_once(cli, caplog):
    code, output = cli("solve my_nets:with_inputs --budget 40")
    assert (code, "smallest budget" in output, (output + caplog.text).count("write '40%'")) == (2, True, 1)


@pytest.mark.parametrize("model", ["torchvision:squeezenet1_1", "timm:test_resnet"])
def test_library_models_can_be_named(cli, model):
    pytest.importorskip(model.split(":")[0])
    assert cli(f"export {model} --input 2x3x64x64 --exact -o p.json")[0] == 0
    assert cli("solve-problem p.json --budget 100% --time-limit 0.3")[0] == 0


def test_a_hugging_face_model_is_built_from_its_configuration(cli):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 8, "n_head": 1, "n_layer": 1, "vocab_size": 9, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2Config(**sizes, architectures=["GPT2LMHeadModel"]).save_pretrained("tiny")
    inputs = "--input input_ids=2x8:int64 --input labels=2x8:long"
    assert cli(f"solve hf:tiny {inputs} --budget min --time-limit 0.2 -o s.json")[0] == 0
    assert cli("run hf:tiny s.json --check --steps 1")[0] == 0


def test_a_check_that_finds_a_difference_fails(cli, monkeypatch):
    cli("solve my_nets:with_inputs --budget 70% --time-limit 0.3 -o s.pkl")
    conform = runtime.conform
    monkeypatch.setattr(runtime, "conform", lambda tensor, layout: conform(tensor, layout).mul_(1.01))
    code, output = cli("run my_nets:with_inputs s.pkl --check --steps 1")
    assert (code, "DIFFERS" in output) == (1, True)


def test_solve_problem_writes_steps_with_their_figures(cli, tmp_path):
    assert cli("solve-problem chain.json --budget 600 --solver auto --time-limit 1 -o steps.json")[0] == 0
    answer = json.loads((tmp_path / "steps.json").read_text())
    replay = cm.simulate(chain(8), answer["steps"])
    assert (answer["peak"], answer["time"]) == (replay.peak_bytes, replay.time) == (600, 19)
    assert 16 <= answer["lower_bound"] <= 19
    assert answer["status"] in ("optimal", "feasible")


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("solve-problem chain.json --budget 10 -o old.json", "smallest budget found is 300 bytes"),
        ("solve-problem chain.json --budget plenty -o old.json", "Cannot read the budget"),
        ("solve-problem my_nets.py --budget 10 -o old.json", "not JSON"),
        ("solve-problem none.json --budget 10 -o old.json", "No such file"),
        ("solve-problem chain.json --budget 600 -o none/steps.json", "does not exist"),
        ("solve my_nets.py:with_inputs --budget 10 -o old.json", "smallest budget"),
        ("solve my_nets.py:broken --memory 50% -o old.json", "Cannot read the memory"),
        ("solve my_nets.py:broken --memory 1GiB --optimizer eve -o old.json", "no optimizer 'eve'"),
        ("solve my_nets.py:broken --budget 50% --optimizer sgd -o old.json", "Use --memory"),
        ("solve my_nets.py:bare --budget 50% -o old.json", "needs its inputs"),
        ("solve my_nets.py:bare --input 4xfour --budget 50% -o old.json", "Cannot read the input"),
        ("solve my_nets.py:bare --input 4x16:int7 --budget 50% -o old.json", "no input dtype"),
        ("solve my_nets.py:bare --input 4x15 --budget 50% -o old.json", "fails on these inputs, with RuntimeError"),
        ("solve my_nets.py:bare --input 4x15 --budget 50% --capture trace -o old.json", "fails on these inputs"),
        ("solve my_nets.py:bare --input 4x16 --device tpu --budget 50% -o old.json", "no device"),
        ("solve my_nets.py:bare --input 4x16 --budget 50% -o old.txt", ".pkl or .json"),
        ("solve my_nets.py:none --input 4x16 --budget 50% -o old.json", "no function 'none'"),
        ("solve my_nets.py:broken --input 4x16 --budget 50% -o old.json", "ValueError: no weights"),
        ("solve my_nets.py:wrong --input 4x16 --budget 50% -o old.json", "must return a torch.nn.Module"),
        ("export torchvision:none --input 4x16 -o old.json", "Unknown model"),
        ("export resnet50 --input 4x16 -o old.json", "torchvision:NAME"),
        ("run my_nets.py:bare chain.json", "right file"),
        ("export my_nets.py:bare --input 4x15 -o old.json", "fails on these inputs, with RuntimeError"),
        (
            "max-batch my_nets.py:bare --input 4x15 --memory 1MiB -o old.json",
            "fails on these inputs, with RuntimeError",
        ),
        ("compare my_nets.py:bare --input 4x15", "fails on these inputs, with RuntimeError"),
        ("solve my_nets.py:bare --input 1,024x16 --budget 50% -o old.json", "not 1,024"),
        ("solve-problem chain.json --budget 60 -o old.json", "write '60%'"),
        ("solve-problem chain.json --budget 1,5GB -o old.json", "decimals with a point"),
        (f"compare {'x' * 300}", "Cannot read the model"),
    ],
)
def test_a_refusal_exits_2_and_leaves_the_output_whole(cli, tmp_path, line, fault):
    (tmp_path / "old.json").write_text("old")
    code, output = cli(line)
    assert (code, fault in output, "Traceback" in output) == (2, True, False), output
    assert (tmp_path / "old.json").read_text() == "old"


@pytest.mark.parametrize(
    "text", ["1,5GB", "62,5%", "90,60,45%", "50%,1,5g", "1,500MB", "1,500.5MB", "0,4", "600,000", "1,000,000,2GB"]
)
def test_a_comma_that_may_be_part_of_a_budget_is_refused(cli, text):
    code, output = cli(f"compare chain.json --budgets 80% {text}")
    assert (code, f"the comma in '{text}'" in output) == (2, True)


@pytest.mark.parametrize("text", ["90%,60%", "90%,500", "1.5GB,2GB", "0.9,0.6", "600,1200", "600000000,1GB", "9MB,min"])
def test_a_comma_separates_budgets(text):
    for typed in ([text], text.replace(",", ", ").split()):
        assert _parser().parse_args(["compare", "p.json", "--budgets", *typed]).budgets == text.split(",")


def test_a_name_that_the_terminal_cannot_show_loses_no_result(cli, tmp_path, monkeypatch):
    (tmp_path / "chain.json").rename("größe.json")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert cli("compare größe.json --budgets 600 --solvers rotor --jobs 1 -o t.csv")[0] == 0
    assert "größe,rotor,600" in (tmp_path / "t.csv").read_text(encoding="utf-8")


@pytest.mark.parametrize("text", ["16x3x224x224", "16,3,224,224", "(16, 3, 224, 224)", "16X3X224X224:float"])
def test_shapes_as_people_type_them(text):
    assert str(parse_input(text)) == "16x3x224x224:float32"


ANNOUNCED_SOLVE = """
from checkmate_py._cli.main import main
from checkmate_py._solvers.task import SOLVERS, solver
auto = SOLVERS["auto"]
solver("auto", auto.floor)(lambda task: print("solving", flush=True) or auto.run(task))
main("solve-problem big.json --budget 10% --time-limit 600 -o old.json".split())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_stops_a_solve(tmp_path):
    (tmp_path / "big.json").write_text(json.dumps(chain_data(600)))
    (tmp_path / "old.json").write_text("old")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    heed = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}  # a background job ignores it
    with subprocess.Popen([sys.executable, "-c", ANNOUNCED_SOLVE], cwd=tmp_path, **pipes, **heed) as process:
        try:
            assert process.stdout.readline() == "solving\n"
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=20)[1]
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in errors, (tmp_path / "old.json").read_text()) == (130, False, "old")


SOLVER_FILE = """
import checkmate_py as cm

def mine(problem, budget_bytes, time_limit):
    return cm.solve(problem, budget_bytes, solver="dtr").steps
"""


@pytest.mark.parametrize("other", ["my_nets.py:tokens", "my_nets.py:bare --input 256x16 --input 4", "my_nets.py:wrong"])
def test_any_other_model_is_told_what_the_schedule_is_for(cli, other):
    assert cli("solve my_nets:with_inputs --budget 70% --time-limit 0.1 -o s.pkl")[0] == 0
    code, output = cli(f"run {other} s.pkl")
    assert (code, output.count("the model 'my_nets:with_inputs', of the class 'Sequential', with the inputs")) == (2, 1)


def test_the_model_that_a_file_names_is_never_loaded(cli, tmp_path):
    (tmp_path / "trap.py").write_text("open('sprung', 'w')")
    cli("solve my_nets:with_inputs --budget 70% --time-limit 0.1 -o s.pkl")
    dataclasses.replace(cm.load("s.pkl"), model="trap.py:net").save("s.pkl")
    for line in ("run my_nets:with_inputs s.pkl --steps 1", "report s.pkl", "compare s.pkl --solvers gist --jobs 1"):
        assert cli(line)[0] == 0
    assert "trap.py:net" in (tmp_path / "s.html").read_text() and not (tmp_path / "sprung").exists()


def test_steps_from_another_program_run_beside_their_problem(cli, tmp_path):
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


def test_a_solver_is_named_as_a_model_is(cli, tmp_path):
    (tmp_path / "my_solver.py").write_text(SOLVER_FILE)
    assert "mine: " in cli("solve-problem chain.json --budget 600 --solver my_solver.py:mine")[1]
    assert "(mine: " in cli("solve my_nets:with_inputs --budget 70% --solver my_solver:mine")[1]
    assert cli("compare chain.json --budgets 800 700 --solvers my_solver.py:mine --jobs 2 -o t.csv")[0] == 0
    assert (tmp_path / "t.csv").read_text().count("mine,") == 2 and "failed" not in (tmp_path / "t.csv").read_text()
    for flags, fault in (("my_solver.py:other", "no function"), ("my_solver.py:mine -o my_solver.py", "the input")):
        code, output = cli(f"solve-problem chain.json --budget 600 --solver {flags}")
        assert (code, fault in output) == (2, True)
