"""The planner's own choice of rewrites, on a machine whose times are made up."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from checks import QUICK
from models import Lambda, Scored
from torch import nn

import checkmate_py as cm
from checkmate_py._measure.profile import Profiler


@pytest.mark.parametrize(
    ("channels_last_s", "copy_s", "chosen"),
    [
        ({3: 0.5, 5: 0.5}, 0.01, {3, 5}),
        ({3: 0.5, 5: 1.5}, 0.01, {3}),
        ({3: 1.5, 5: 1.5}, 0.01, set()),
        ({3: 0.98, 5: 0.98}, 0.0, set()),
        ({3: 0.5, 5: 0.5}, 5.0, set()),
    ],
    ids=["faster", "faster for some", "slower", "within the noise", "not worth the copies"],
)
def test_convolutions_go_channels_last_where_that_measures_faster(
    channels_last_s, copy_s, chosen, monkeypatch, empty_cache
):
    """A plain convolution takes a second. `channels_last_s` is by the kernel's size."""

    def time_s(node, variant):
        if variant.family == "layout":
            return copy_s
        if not node.name.startswith("convolution"):
            return 0.0
        is_last = any(ref.layout.is_channels_last for ref in variant.refs)
        return channels_last_s[model.get_submodule(node.module).kernel_size[0]] if is_last else 1.0

    def measure(self, graph, node, variants, timed=True):
        found = zip(variants, usual(self, graph, node, variants, timed=False), strict=True)
        return [dataclasses.replace(measured, time_s=time_s(node, variant)) for variant, measured in found]

    usual, sizes = Profiler.measure, (3, 3, 5, 5)
    monkeypatch.setattr(Profiler, "measure", measure)
    model = Scored(nn.Sequential(*(nn.Conv2d(4, 4, size, padding=size // 2) for size in sizes)))
    schedule = cm.plan(model, torch.randn(2, 4, 6, 6), budget="1GiB", time_limit=QUICK)
    sites = schedule.rewrites.get("layout", ())
    assert [f"convolution_{at + 1}" in sites for at in range(4)] == [size in chosen for size in sizes]


def heavy_weights(name):
    if name == "fold":
        return Scored(nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256).eval())), torch.randn(4, 256)
    model = Lambda(lambda self, x: F.cross_entropy(self.head(x), torch.arange(16)), head=nn.Linear(256, 512))
    return model.bfloat16(), torch.randn(16, 256).bfloat16()


@pytest.mark.parametrize("budget", ["101%", "min"])
@pytest.mark.parametrize("name", ["fold", "loss-head"])
def test_a_rewrite_that_needs_more_than_eager_is_not_forced(name, budget):
    """Both hold copies of a weight's gradient, which is here most of the memory. The 1% is for a norm's statistics."""
    schedule = cm.plan(*heavy_weights(name), budget=budget, time_limit=QUICK)
    assert schedule.budget_bytes <= 1.01 * schedule.eager_peak_bytes and not schedule.rewrites


def test_a_refusal_names_the_least_with_or_without_a_rewrite():
    with pytest.raises(cm.BudgetTooSmall) as refusal:
        cm.plan(*heavy_weights("fold"), budget=1000, time_limit=QUICK)
    assert refusal.value.smallest < 1.2 * 256 * 256 * 4
