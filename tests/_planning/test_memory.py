"""The budget holds as measured."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checks import QUICK, memory_of, optimized, peak_of
from models import Scored, convnet, images, loss_of, perceptron, table
from torch import nn

import checkmate_py as cm

MODELS = {
    "convnet": lambda: (convnet(8, dropout=0.1, width=16), images(16, 32)),
    "perceptron": lambda: (perceptron(10), table(8192)),
    "transformer": lambda: (
        nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(4))),
        torch.randn(8, 96, 32),
    ),
}


@pytest.mark.no_values
@pytest.mark.parametrize("name", MODELS)
def test_the_prediction_is_just_above_the_measured_peak(name, device):
    net, x = MODELS[name]()
    model, x = Scored(net).to(device), x.to(device)
    eager = peak_of(model, x)
    for budget in (2 * eager, int(0.6 * eager), "min"):
        ours = optimized(model, budget)
        measured = peak_of(ours, x)
        (schedule,) = cm.schedules(ours)
        assert measured <= schedule.peak_bytes <= schedule.budget_bytes
        assert schedule.peak_bytes <= 1.03 * measured
        assert 0.9 * eager < schedule.eager_peak_bytes < 1.01 * eager  # eager holds a formula's temporaries longer
    assert measured < 0.5 * eager


@pytest.mark.no_values
@pytest.mark.parametrize("name", MODELS)
def test_a_model_with_room_for_everything_recomputes_nothing(name, device, steady_times):
    """A lucky timing of an in-place variant could pay for a recomputation."""
    net, x = MODELS[name]()
    model, x = Scored(net).to(device), x.to(device)
    assert cm.plan(model, x, budget=2 * peak_of(model, x), time_limit=QUICK).recomputed == 0


@pytest.mark.no_values
@pytest.mark.thorough
def test_the_smallest_budget_works_even_with_an_empty_cache(device, tmp_path, monkeypatch):
    model, x = Scored(convnet()).to(device), images(device=device)
    with pytest.raises(cm.BudgetTooSmall, match=r"set at \S+ in net\.\d") as refusal:
        optimized(model, 1000, reserve=4096)(x)
    monkeypatch.setenv("CHECKMATE_CACHE", str(tmp_path))
    assert peak_of(optimized(model, refusal.value.smallest, reserve=4096), x) <= refusal.value.smallest - 4096


@pytest.mark.no_values
def test_outputs_and_incoming_gradients_are_inside_the_budget(device):
    model, x = optimized(perceptron(8).to(device), "70%"), table(4096, device)

    def step():
        output = model(x)
        output.backward(torch.ones_like(output))

    for _ in range(2):  # the second step accumulates
        step()
        assert memory_of(step, device)[0] <= cm.schedules(model)[0].budget_bytes


def test_a_smaller_shape_stays_within_the_budget():
    model = optimized(Scored(convnet(6)), "60%")
    model(images(8, 32))
    budget = cm.schedules(model)[0].budget_bytes
    assert all(peak_of(model, images(*shape)) <= budget for shape in ((7, 32), (8, 30), (1, 32)))


@pytest.mark.no_values
def test_nothing_is_held_between_steps_or_after_a_skipped_backward(device):
    model, x, losses = optimized(convnet(dropout=0.1).to(device)), images(device=device), []
    model(x)

    def steps():
        for _ in range(5):
            model(x)
            losses.append(loss_of(model(x.clone())))
            losses[-1].backward()
        model.zero_grad()

    gc.disable()
    try:
        assert memory_of(steps, device)[1] < x.nbytes / 4
    finally:
        gc.enable()


@pytest.mark.parametrize(("state", "copies"), [("new", 3), ("with gradients", 2), ("frozen", 0)])
def test_the_auto_budget_leaves_a_margin_and_room_for_the_optimizer(state, copies, monkeypatch):
    """Adam's two moments are to come, and so is a first gradient to accumulate into."""
    free, wide = 4 * 10**6, nn.Linear(16, 8192, bias=False)
    monkeypatch.setattr("checkmate_py._torch.device.Cpu.free_bytes", lambda _: free)
    wide.weight.grad = torch.zeros_like(wide.weight) if state == "with gradients" else None
    model = Scored(nn.Sequential(nn.PReLU(), wide.requires_grad_(state != "frozen")))
    schedule = cm.plan(model, (table(4),), budget="auto", time_limit=QUICK)
    left = 0.9 * free - copies * wide.weight.nbytes
    assert left * 15 / 16 < schedule.budget_bytes <= left


CAPPED = """
import haste, resource, psutil, torch
from checks import optimized
from models import Scored, perceptron, table

def step(model, x):
    loss = model(x)
    loss.backward()
    return loss.item()

haste.hurry()
torch.manual_seed(0)
model = Scored(perceptron(40))
step(optimized(Scored(perceptron(3))), table())  # load the libraries and start their threads
x = table(200_000)
cap = psutil.Process().memory_info().data + 650 * 2**20
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
try:
    step(model, x)
except RuntimeError as error:
    print("eager:", "allocate memory" in str(error))
ours = optimized(model, "250MiB")
optimizer, losses = torch.optim.SGD(ours.parameters(), 0.01), []
for _ in range(2):
    optimizer.zero_grad()
    losses.append(step(ours, x))
    torch.nn.utils.clip_grad_norm_(ours.parameters(), 1e-2)  # a longer step need not go downhill in so deep a net
    optimizer.step()
print("planned:", losses[1] < losses[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's memory")
def test_planning_and_training_under_a_cap_that_eager_exceeds(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that freed tensors leave the process at once
    done = subprocess.run([sys.executable, "-c", CAPPED], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["eager: True", "planned: True"], done.stderr
