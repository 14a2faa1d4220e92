"""Planning allocates no more of the logits than the budget allows."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from checks import QUICK
from models import Lambda
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import checkmate_py as cm
from checkmate_py._measure.profile import Profiler
from checkmate_py._rewrites.slicing import row_slices

ROWS, CLASSES = 2048, 4096
LOGITS_BYTES = ROWS * CLASSES * 4


class Largest(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.nbytes = max([self.nbytes, *(t.nbytes for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


@pytest.fixture
def largest(monkeypatch, empty_cache):
    """Of the tensors that measuring makes."""

    def measure(*args, **kwargs):
        with mode:
            return usual(*args, **kwargs)

    mode, usual = Largest(), Profiler.measure
    monkeypatch.setattr(Profiler, "measure", measure)
    monkeypatch.setattr("checkmate_py._torch.device.Cpu.cache_bytes", lambda _: 2**20)
    return mode


@pytest.fixture
def each_product_takes_a_second(monkeypatch, empty_cache):
    """And nothing else takes any time. Eager has two products here, and the slices repeat one."""

    def seconds(variant):
        calls = variant.args[0].instructions if variant.function is row_slices.run else [variant]
        return float(sum(call.function in products for call in calls))

    def measure(self, graph, node, variants, timed=True):
        found = zip(usual(self, graph, node, variants, timed), variants, strict=True)
        return [each and replace(each, time_s=seconds(variant)) for each, variant in found]

    aten, usual = torch.ops.aten, Profiler.measure
    products = aten.mm.default, aten.addmm.default, row_slices.add_product
    monkeypatch.setattr(Profiler, "measure", measure)


def plan(budget, reduce=torch.mean):
    def forward(self, x, labels):
        return reduce(F.cross_entropy(self.head(x), labels, reduction="none"))

    args = torch.randn(ROWS, 4), torch.randint(CLASSES, (ROWS,))
    return cm.plan(Lambda(forward, head=nn.Linear(4, CLASSES)), args, budget=budget, time_limit=QUICK)


@pytest.mark.parametrize("budget", ["min", "10%", "12MiB"])
def test_the_whole_logits_are_never_made(budget, largest, each_product_takes_a_second):
    schedule = plan(budget)
    assert largest.nbytes <= LOGITS_BYTES / 16
    assert 3 * LOGITS_BYTES < schedule.eager_peak_bytes < 3.1 * LOGITS_BYTES
    assert (schedule.eager_time_s, schedule.time_s) == (pytest.approx(2, rel=0.2), 3)


def test_nor_for_indices_that_come_from_the_loss(largest):
    plan("min", lambda losses: losses.topk(9).values.mean())
    assert largest.nbytes <= LOGITS_BYTES / 16


def test_they_are_measured_where_they_fit(largest):
    plan("101%")
    assert largest.nbytes == LOGITS_BYTES


def test_eager_is_not_charged_twice_for_the_ops_that_had_room(each_product_takes_a_second):
    """A product holds the logits once, and the softmax twice."""
    schedule = plan(LOGITS_BYTES * 3 // 2)
    assert (schedule.eager_time_s, schedule.time_s) == (2, 3)
