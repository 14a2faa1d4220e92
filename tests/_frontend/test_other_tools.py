"""Planned models among PyTorch's other tools."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from checks import QUICK, assert_same, optimized
from live_checks import outcome
from models import Scored, loss_of, perceptron, table
from torch import nn

import checkmate_py as cm

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

CONVERTERS = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "jit.trace": torch.jit.trace,
}


@pytest.mark.parametrize("name", CONVERTERS)
def test_a_converter_gets_the_model_as_it_was_written(name):
    model, x = perceptron(2), table(8)
    ours = optimized(model)
    for planned in (ours, nn.Sequential(ours)):
        assert_same(CONVERTERS[name](planned, x)(-x).detach(), model(-x).detach(), 0)


@pytest.mark.parametrize("name", CONVERTERS)
def test_a_frozen_model_is_converted(name):
    if name == "strict export" and torch.__version__ < "2.14":
        pytest.skip("it takes only weights that the module lists")
    model, x = perceptron(2), table(8)
    assert_same(CONVERTERS[name](cm.freeze(model, x, time_limit=QUICK), x)(-x).detach(), model(-x).detach(), 0)


def test_fx_sees_through_a_planned_submodule():
    model, x = Scored(perceptron(1)), table(8)
    assert_same(torch.fx.symbolic_trace(nn.Sequential(optimized(model)))(x), model(x), 0)


@pytest.mark.parametrize("convert", [lambda model, _: torch.jit.script(model), torch.jit.trace])
def test_a_torchscript_module_trains_live(convert):
    model, x = nn.Sequential(perceptron(4), nn.BatchNorm1d(16)), table()
    eager, ours = (convert(copy.deepcopy(model), x) for _ in range(2))
    assert cm.plan(ours, x, budget="70%", time_limit=QUICK).capture == "live"
    cm.optimize(ours, "70%", time_limit=QUICK)
    for _ in range(3):
        assert_same(*(outcome(twin, lambda m: loss_of(m(x)).backward()) for twin in (ours, eager)), 1e-5)
    assert cm.schedules(ours)[0].recomputed and not cm.schedules(cm.restore(ours)) and ours(x).requires_grad
    with pytest.raises(cm.CheckmateError, match="TorchScript"):
        cm.freeze(eager, x)


FORKING = """
import os, torch, checkmate_py
model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), torch.ones(2, 4)
checkmate_py.optimize(model, schedule=checkmate_py.plan(model, x, budget="1MiB", time_limit=0.1))
if not os.fork():
    model(x).sum().backward()
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork") or torch.cuda.is_available(), reason="autograd cannot fork beside a GPU")
def test_a_child_that_is_forked_after_planning_trains():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=300)


ONE_THREAD_EACH = """
import torch, checkmate_py
from concurrent.futures import ThreadPoolExecutor
for _ in range(3):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(checkmate_py.plan, model, torch.ones(2, 4), budget="1MiB", time_limit=0.1).result()
"""


def test_planning_outlasts_the_thread_that_planned_first():
    subprocess.run([sys.executable, "-c", ONE_THREAD_EACH], check=True, timeout=300)
