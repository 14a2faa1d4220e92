"""Rewrites, and variants that hold only while a condition does, against eager."""

import copy
import dataclasses
import random

import pytest
import torch
from checks import QUICK, Dispatched, assert_same, assert_trains_as_eager, capture, peak_of, train, with_steps
from models import Scored, convnet, images, random_model
from torch import nn

import checkmate_py as cm
from checkmate_py._measure.stopwatch import Stopwatch
from checkmate_py._rewrites import layout


@pytest.mark.parametrize("seed", range(10))
def test_any_choice_of_channels_last_ops_trains_as_eager(seed, channels_last, device):
    channels_last(0.6 if seed % 2 else 1, seed)
    model = random_model(random.Random(seed), 7).double().to(device)
    x = torch.randn(6, 4, 8, 8, device=device).double()

    def script(twin):
        given = x.clone().requires_grad_()
        output = twin(given)
        (gradient,) = torch.autograd.grad(output.square().sum(), given)
        return output, output.stride(), gradient, train(twin, [x, x[:4]])

    ours = assert_trains_as_eager(model, script, 1e-9, budget="150%")
    assert all(schedule.rewrites["layout"] for schedule in cm.schedules(ours))


def test_a_channels_last_schedule_is_saved_and_holds_its_budget(channels_last, tmp_path):
    channels_last(1)
    model, x = Scored(convnet(6, 0.1, 16)), images(16, 32)
    cm.plan(model, (x,), budget="60%", time_limit=QUICK).save(tmp_path / "s.pkl")
    channels_last(0)
    schedule = cm.load(tmp_path / "s.pkl")
    assert 0.97 * schedule.peak_bytes < peak_of(cm.optimize(model, schedule=schedule), x) <= schedule.peak_bytes
    assert "channels-last" in str(schedule)
    assert cm.schedules(model) == [schedule]


def test_three_dimensions_go_channels_last(channels_last):
    channels_last(1)
    model = nn.Sequential(nn.Conv3d(2, 4, 3), nn.BatchNorm3d(4), nn.ReLU(True), nn.MaxPool3d(2), nn.Conv3d(4, 4, 1))
    assert_trains_as_eager(model.double(), lambda m: train(m, [torch.randn(2, 2, 6, 8, 6).double()]), 1e-9, "300%")


@pytest.mark.parametrize(("channels", "stride", "moves"), [(3, 2, False), (3, 1, True), (16, 2, True)])
def test_a_weights_gradient_that_would_overrun_a_buffer_keeps_its_layout(channels, stride, moves):
    graph = capture(nn.Conv2d(channels, 8, 1, stride), torch.randn(2, channels, 6, 6))[0].graph
    assert ("convolution_backward_1.weight" in layout.flexible(graph)) == moves


def test_the_layout_is_chosen_for_stretches_that_pay_for_their_copies():
    graph = capture(nn.Sequential(*(nn.Conv2d(4, 4, 1) for _ in range(5))), torch.randn(2, 4, 5, 5))[0].graph
    gain_s = dict.fromkeys(layout.flexible(graph), -10.0) | {f"convolution_{n}": 1.0 for n in range(1, 6)}

    def forward_sites(copy_s):
        return layout.best_sites(graph, gain_s, lambda _: copy_s)[0]

    assert forward_sites(0.1) == [f"convolution_{n}" for n in range(1, 6)]
    assert forward_sites(1.0) == []


@pytest.mark.parametrize(
    "pool", [nn.FractionalMaxPool2d(2, output_ratio=0.7), nn.MaxPool3d((1, 2, 2))], ids=["fractional", "unbatched"]
)
def test_pooling_that_needs_its_layout_keeps_it(pool, channels_last):
    channels_last(1)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), pool, nn.Conv2d(4, 4, 3))
    ours = assert_trains_as_eager(model.double(), lambda m: train(m, [images().double()]), 1e-9, "300%")
    assert "convolution_2" in cm.schedules(ours)[0].rewrites["layout"]


@pytest.mark.parametrize("scale", [0.0, 1e-6, float("nan")])
def test_a_norm_runs_from_its_output_only_while_its_scale_allows(scale, device):
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3), nn.LayerNorm(12))
    eager, x = Scored(net).double().to(device), images(device=device).double()
    safe = cm.plan(eager, (x,), budget="1GiB", solver="keep-all")
    safe = dataclasses.replace(safe, problem=cm.extract(eager, (x,)))
    steps = [(op, "from-output" if "norm_backward" in op else variant) for op, variant in safe.steps]
    ours = cm.optimize(
        copy.deepcopy(eager), schedule=dataclasses.replace(with_steps(safe, steps), safe_steps=safe.steps)
    )
    ours(x), eager(x)
    for changed in (None, 1, 3):
        seen = []
        for model in (eager, ours):
            model.zero_grad()
            for at in (1, 3):
                model.net[at].weight.data.fill_(1)[0] = scale if at == changed else 1
                model.net[at].bias.data.fill_(0.5)
            with Dispatched() as dispatched:
                model(x).backward()
            seen.append([p.grad for p in model.parameters()])
        assert_same(*seen, 1e-12)
        assert bool(dispatched.batches("reciprocal")) == (changed is None and device == "cpu")


def test_the_solver_takes_a_norms_output_where_that_saves_time(monkeypatch, empty_cache):
    monkeypatch.setattr(Stopwatch, "times_s", lambda _, steps, *__: dict.fromkeys(steps, 1.0))
    model = Scored(nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(16, 16), nn.BatchNorm1d(16)))))
    schedule = cm.plan(model, (torch.randn(4096, 16),), budget="70%", work=2000)
    uses = [any(variant.startswith("from-output") for _, variant in steps) for steps in schedule.step_lists]
    assert uses == [True, False]
