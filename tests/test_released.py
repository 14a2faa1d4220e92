"""What released versions stored still opens, and still trains its model within its budget."""

import logging
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checks import QUICK, assert_same, memory_of
from torch import nn

import checkmate_py as cm

pytest.importorskip("transformers")

from released.write import cnn, gpt2

RELEASES = sorted(path.parent for path in (Path(__file__).parent / "released").glob("*/cnn.pkl"))

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
both = pytest.mark.parametrize("build", [cnn, gpt2], ids=lambda build: build.__name__)


def step(model, args, kwargs):
    output = model(*args, **kwargs)
    loss = output.loss if kwargs else output.sum()
    loss.backward()
    return loss.detach()


def assert_trains(ours, build, budget_bytes, caplog):
    eager, args, kwargs = build()
    seen = []
    for model in (eager, ours):
        torch.manual_seed(1)
        optimizer, losses = torch.optim.SGD(model.parameters(), 1e-3), []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(step(model, args, kwargs))
            optimizer.step()
        seen.append((losses, [weight.grad for weight in model.parameters()], list(model.parameters())))
    assert_same(*seen, 1e-4)
    ours.zero_grad()
    assert memory_of(lambda: step(ours, args, kwargs))[0] <= budget_bytes
    stored, *others = cm.schedules(ours)
    assert {schedule.budget_bytes for schedule in others or [stored]} == {budget_bytes}
    lines = [r.getMessage() for r in caplog.records if r.name == "checkmate_py" and r.levelno >= logging.WARNING]
    assert len(others) <= 1 and len(lines) == len(others) + (budget_bytes > stored.budget_bytes)
    assert build is cnn or "Planning again in its budget" in lines[0]  # the release built a square mask


@both
@pytest.mark.parametrize("suffix", [".pkl", ".json"])
def test_a_schedule_trains_its_model(release, build, suffix, caplog):
    schedule = cm.load(release / f"{build.__name__}{suffix}")
    assert_trains(cm.optimize(build()[0], schedule=schedule, time_limit=QUICK), build, schedule.budget_bytes, caplog)


@both
@pytest.mark.parametrize("kind", [pytest.param("optimized", marks=pytest.mark.thorough), "scheduled"])
def test_a_saved_model_trains(release, build, kind, caplog):
    ours = torch.load(release / f"{build.__name__}.{kind}.pt", weights_only=False)
    (stored,) = cm.schedules(ours)
    budget_bytes = stored.budget_bytes
    if kind == "optimized" and f"({torch.backends.cpu.get_cpu_capability()})" not in stored.problem.device:
        # It was saved at "min", and convolutions take other workspaces with another instruction set.
        model, args, kwargs = build()
        budget_bytes = max(budget_bytes, cm.plan(model, args, kwargs, "min", time_limit=QUICK).budget_bytes)
    assert_trains(ours, build, budget_bytes, caplog)


@both
def test_a_frozen_model_runs(release, build):
    frozen = torch.load(release / f"{build.__name__}.frozen.pt", weights_only=False)
    (stored,), (eager, args, kwargs) = cm.schedules(frozen), build()
    with torch.no_grad():
        assert_same(frozen(*args, **kwargs), eager.eval()(*args, **kwargs), 1e-5)
    assert memory_of(lambda: frozen(*args, **kwargs))[0] <= stored.budget_bytes


@both
def test_a_problem_is_whole_and_is_solved(release, build, tmp_path):
    path = release / f"{build.__name__}.problem.json"
    problem = cm.load_problem(path)
    problem.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == path.read_bytes()
    solution = cm.solve(problem, "70%", time_limit=QUICK)
    assert (
        cm.simulate(problem, solution.steps).peak_bytes
        <= 0.7 * cm.load(release / f"{build.__name__}.pkl").eager_peak_bytes
    )


def test_pickled_results_open(release):
    old = pickle.loads((release / "objects.pickle").read_bytes())  # this repository's own file
    schedule = old["schedule"]
    assert isinstance(schedule, cm.Schedule) and cm.simulate(schedule.problem, schedule.steps) == old["replay"]
    assert isinstance(old["refusal"], cm.BudgetTooSmall) and old["refusal"].smallest <= schedule.peak_bytes
    assert old["verdict"].ok and old["verdict"].budget_bytes == schedule.budget_bytes
    assert old["sharing"].shared_bytes == cm.share_buffers(schedule).shared_bytes
    assert old["report"].html() == cm.report(schedule).html()
    assert "keep-all" in str(old["comparison"]) and f"a batch of {old['limit'].batch}" in str(old["limit"])
    assert old["function"] is cm.optimize


def test_a_saved_model_opens_before_this_package_is_imported(release):
    script = (
        "import sys, torch; print(*(type(torch.load(f, weights_only=False).forward).__name__ for f in sys.argv[1:]))"
    )
    files = [release / f"cnn.{kind}.pt" for kind in ("frozen", "optimized")]
    done = subprocess.run([sys.executable, "-c", script, *files], capture_output=True, text=True)
    assert done.stdout == "_FrozenForward PlannedForward\n", done.stderr


def changed(build, change):
    model, args, kwargs = build()
    change(model)
    return model, args, kwargs


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("cnn", lambda: cnn(depth=2)),
        ("cnn", lambda: cnn(nn.GELU)),
        ("cnn", lambda: changed(cnn, nn.Module.eval)),
        ("gpt2", lambda: gpt2(n_layer=1)),
        ("gpt2", lambda: gpt2(activation_function="relu")),
        ("gpt2", lambda: changed(gpt2, nn.Module.eval)),
        ("gpt2", lambda: changed(gpt2, lambda model: model.transformer.h[0].mlp.requires_grad_(False))),
    ],
)
def test_another_model_is_refused(release, name, other):
    model, args, kwargs = other()
    with pytest.raises(cm.CheckmateError, match="another model"):
        cm.optimize(model, schedule=cm.load(release / f"{name}.pkl"))(*args, **kwargs)
