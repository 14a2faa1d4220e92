"""Measuring does no more work than it must."""

import itertools
import weakref

import numba
import pytest
import torch
from checks import QUICK, capture
from models import Lambda, Scored, convnet, images, perceptron, table
from torch import nn

import checkmate_py as cm
from checkmate_py._measure import profile
from checkmate_py._measure.samples import Samples
from checkmate_py._measure.stopwatch import Stopwatch
from checkmate_py._torch.device import Cpu


@pytest.mark.parametrize(
    ("first_s", "later_s", "runs", "times_s"),
    [
        ({0: 0.01, 1: 0.03}, [], [], {0: 0.01, 1: 0.03}),
        ({0: 0.01}, [0.02], [1], {0: 0.01, 1: 0.02}),
        ({0: 0.01, 1: 0.5}, [0.02], [1], {0: 0.01, 1: 0.02}),
        ({0: 2e-4, 1: 2e-4}, [1e-5, 4e-5, 9e-5, 5e-5, 2e-5, 6e-5], [0, 1] * 3, {0: 2e-5, 1: 5e-5}),
    ],
    ids=["long ones run no more", "no first time", "far slower than the other", "short ones get their median"],
)
def test_which_runs_give_the_time(first_s, later_s, runs, times_s, monkeypatch):
    seen, clock = [], iter(later_s)
    monkeypatch.setattr(Cpu, "op_time_s", lambda _, work: work() or next(clock))
    steps = {at: lambda at=at: seen.append(at) for at in range(2)}
    assert Stopwatch(torch.device("cpu")).times_s(steps, 0, first_s) == times_s
    assert seen == runs


@pytest.fixture
def first_times(monkeypatch, empty_cache):
    """For each op that is timed, the times of its variants' first runs. Each such run seems to take a second."""

    def times_s(self, steps, touched_bytes, first_s):
        seen.append(dict(first_s))
        return dict.fromkeys(steps, 1.0)

    seen = []
    monkeypatch.setattr(Stopwatch, "times_s", times_s)
    monkeypatch.setattr(profile, "time", type("Clock", (), {"perf_counter": itertools.count().__next__}))
    return seen


def test_the_run_for_the_workspace_gives_the_time(first_times):
    cm.extract(Lambda(lambda self, x: x.sin()), table())
    assert first_times[0] == {0: 1}


def test_but_not_if_it_compiled_a_kernel(first_times, monkeypatch):
    def conform(tensor, layout):
        numba.njit(lambda: 0)()
        return tensor

    monkeypatch.setattr(profile.runtime, "conform", conform)
    cm.extract(Lambda(lambda self, x: x.sin()), table())
    assert first_times[0] == {}


def test_nor_for_an_op_from_elsewhere(first_times):
    @torch.library.custom_op("checkmate_tests::slow_to_start", mutates_args=())
    def slow_to_start(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    slow_to_start.register_fake(torch.empty_like)
    cm.extract(Lambda(lambda self, x: slow_to_start(x)), table())
    assert first_times[0] == {}


def test_a_steps_measurements_are_one_file_that_another_budget_uses(empty_cache, monkeypatch):
    model = Scored(perceptron(4))
    cm.plan(model, table(), budget="min", exact=True, time_limit=QUICK)
    assert len(list((empty_cache / "profiles").iterdir())) == 1
    monkeypatch.setattr(profile, "standalone", None)
    assert cm.plan(model, table(), budget="90%", exact=True, time_limit=QUICK).recomputed


def test_large_samples_serve_the_next_op_until_one_overwrites_them():
    model = Lambda(lambda self, x: (x.sin() * x.cos()).exp())
    captured, arguments = capture(model, table(2**13))
    graph, samples = captured.rewritten({}), Samples(arguments, {})
    (product,) = (node for node in graph.nodes if node.name == "mul_1")

    def storages(variant):
        samples.keep_for([variant])
        return [tensor.untyped_storage() for tensor in samples.operands(graph, variant, {})[1]]

    usual, in_place = product.variants[0], product.variants[-1]
    left, right = storages(usual)
    assert left is not right and storages(in_place) == [left, right]
    same, fresh = storages(usual)
    assert same is left and fresh is not right
    held = weakref.ref(left)
    del left, same
    samples.keep_for([])
    assert held() is None


def test_what_only_saves_memory_is_not_measured_where_all_fits():
    def offered(budget):
        problem = cm.plan(Scored(convnet(2)), images(), budget=budget, time_limit=QUICK).problem
        names = {variant.name for op in problem.ops for variant in op.variants}
        return any(op.optional for op in problem.ops), "slices-4" in names, "from-bits" in names

    assert offered("1GiB") == (False, False, False)
    assert offered("90%") == (True, True, True)


def test_a_budget_that_needs_what_was_left_out_still_gets_it(monkeypatch):
    model, x = Scored(nn.Sequential(*(nn.Conv2d(16, 16, 3, padding=1) for _ in range(2)))), torch.randn(16, 16, 16, 16)
    options = {"time_limit": QUICK, "without": "layout"}
    least = cm.plan(model, x, budget="min", **options)
    monkeypatch.setattr("checkmate_py._planning.search.spare_bytes", lambda *_: float("inf"))
    assert any(variant.startswith("slices") for _, variant in least.steps)
    assert cm.plan(model, x, budget=least.budget_bytes, **options).peak_bytes <= least.budget_bytes
