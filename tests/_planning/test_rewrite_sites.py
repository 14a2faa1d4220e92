"""The planner's own choice of rewrites, on a machine whose times are made up."""

import dataclasses

import pytest
import torch
from checks import QUICK
from models import Scored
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
