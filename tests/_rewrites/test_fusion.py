"""Fused regions, against eager. Compiling takes seconds for each kernel, so most tests leave that out."""

import copy
import dataclasses
import math
import random

import pytest
import torch
import torch.nn.functional as F
from checks import QUICK, Dispatched, assert_same, assert_trains_as_eager, capture, optimized, peak_of, train
from fusing import leave_uncompiled
from models import Lambda, Scored, convnet, images, perceptron, random_model, table, token_model, tokens
from torch import nn

import checkmate_py as cm
from checkmate_py._graph import Layout
from checkmate_py._measure.profile import Profiler
from checkmate_py._rewrites import fusion, views
from checkmate_py._rewrites.fusion import kernels
from checkmate_py._rewrites.fusion.meanings import meaning
from checkmate_py._rewrites.fusion.patterns import Pattern
from checkmate_py._torch.private_inductor import Compiled


def is_fused(model):
    return all("fuse" in schedule.rewrites for schedule in cm.schedules(model))


def squashed(x):
    return 0.5 * x * (1 + torch.tanh(0.8 * x))


def stack(depth=3):
    """Equal layers with dropout, whose loss is outside."""
    return nn.Sequential(
        *(m for _ in range(depth) for m in (nn.Linear(16, 16), Lambda(lambda _, x: squashed(x)), nn.Dropout(0.2))),
        nn.Linear(16, 16),
    )


@pytest.mark.long
def test_equal_layers_and_later_shapes_share_their_kernels(all_fused, device):
    def script(model):
        losses = []
        for rows in (512, 480, 301, 333, 400, 411):
            losses += train(model, [table(rows, device)])
            counts.append(kernels.compilations())
        return losses

    counts = []
    assert is_fused(assert_trains_as_eager(stack(5).to(device), script, 1e-5, "70%", fuse=True))
    before, first, _, third, *later = counts[5:]
    assert first - before <= 2 and third - before <= 6 and set(later) == {third}


@pytest.mark.long
def test_a_fused_batch_norm_trains_as_eager_and_holds_its_budget(all_fused, channels_last, device, tmp_path):
    channels_last(1)
    net = nn.Sequential(*(m for _ in range(3) for m in (nn.Conv2d(8, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.ReLU(True))))
    eager, x = nn.Sequential(*net, nn.Conv2d(8, 1, 1)).to(device), torch.randn(8, 8, 16, 16, device=device)
    cm.plan(eager, (x,), budget="90%", fuse=True, time_limit=QUICK).save(tmp_path / "s.json")
    schedule = cm.load(tmp_path / "s.json")
    ours = cm.optimize(copy.deepcopy(eager), schedule=schedule)
    assert_same(*((train(m, [x, x]), dict(m.state_dict())) for m in (ours, eager)), 1e-4)
    assert "ops are fused" in str(schedule) and cm.schedules(ours) == [schedule]
    ours.zero_grad()
    assert peak_of(Lambda(lambda self, x: self.net(x).sum(), net=ours), x) <= schedule.budget_bytes + 1024
    with Dispatched() as dispatched:
        ours(x).sum().backward()
    assert not {"relu", "relu_", "threshold_backward", "native_batch_norm"} & {op for op, _ in dispatched.calls}


@pytest.mark.long
def test_compiled_kernels_inside_slices_under_autocast(all_fused, device):
    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))

    def script(model):
        with torch.autocast(device, torch.bfloat16):
            output = model(torch.randn(3, 401, 8, device=device))
        output.float().square().mean().backward()
        return output

    model = Lambda(forward, gate=nn.Linear(8, 512), up=nn.Linear(8, 512), down=nn.Linear(512, 8)).to(device)
    ours = assert_trains_as_eager(model, script, 2e-2, "30%", fuse=True)
    assert {"fuse", "row-slices"} <= cm.schedules(ours)[0].rewrites.keys()


@pytest.mark.parametrize("seed", range(6))
def test_fused_regions_in_any_layout_train_as_eager(seed, all_fused_uncompiled, channels_last):
    channels_last(0.6 if seed % 2 else 1, seed)
    model, x = Scored(random_model(random.Random(seed), 7)).double(), torch.randn(6, 4, 8, 8).double()
    assert is_fused(assert_trains_as_eager(model, lambda m: train(m, [x, x[:4]]), 1e-6, "150%", fuse=True))


def test_a_fused_language_model_trains_as_eager_at_changing_lengths(all_fused_uncompiled):
    batches = [tokens(4, length) for length in (50, 31, 64)]
    ours = assert_trains_as_eager(token_model(2, 0.1).double(), lambda m: train(m, batches), 1e-6, "60%", fuse=True)
    assert is_fused(ours)


@pytest.mark.parametrize("error", [0, 1e-3])
def test_verify_tells_a_relu_that_rounding_flips_inside_a_kernel_from_a_wrong_kernel(error, all_fused, monkeypatch):
    def wrong(function, *_):
        return Compiled(lambda *given: [each * (1 + error) for each in function(*given)], lambda _: True, lambda: None)

    def forward(self, x, edge):
        y = self.a(x)
        return self.b((y.tanh() - edge).relu() + y)

    monkeypatch.setattr(kernels, "_forms", {})
    monkeypatch.setattr("checkmate_py._torch.private_inductor.compile_function", wrong)
    model, x = Lambda(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 16)), table()
    edge, ours = model.a(x).tanh().detach(), optimized(model, "300%", fuse=True)
    assert bool(cm.verify(ours, (x, edge))) == (not error) and is_fused(ours)
    for each in (model, ours):
        each(x, edge).sum().backward()
    assert not torch.allclose(ours.a.bias.grad, model.a.bias.grad, rtol=0.01)


def test_backward_is_offered_to_compute_a_stored_value_again():
    graph = capture(Scored(convnet(2)), images())[0].graph
    names = {variant.name for region in fusion.regions(graph)[1] for variant in region.node.variants}
    assert names == {"fused", "fused-recomputing"}


@pytest.mark.parametrize("op", [torch.round, torch.floor, torch.sign, lambda x: x > 0.5, torch.rand_like])
def test_what_draws_or_decides_stays_outside(op):
    model = Lambda(lambda self, x: (squashed(y := self.net(x) * 2) * op(y + 1)).sum(), net=nn.Linear(16, 16))
    fused = fusion.regions(capture(model, table())[0].graph)[0]
    left = {node.name.rpartition("_")[0] for node in fused.nodes}
    assert left & {"round", "floor", "sign", "gt", "rand_like"} and "tanh" not in left


@pytest.mark.parametrize(("fused_s", "expected"), [(1.0, True), (100.0, False)])
def test_kernels_are_fused_only_where_they_measure_faster(fused_s, expected, monkeypatch, empty_cache, caplog):

    def measure(self, graph, node, variants, timed=True):
        found = usual(self, graph, node, variants, timed)
        times = (fused_s if variant.family == "fuse" else 1.0 for variant in variants)
        return [each and dataclasses.replace(each, time_s=time_s) for each, time_s in zip(found, times, strict=True)]

    leave_uncompiled(monkeypatch)
    usual = Profiler.measure
    monkeypatch.setattr(Profiler, "measure", measure)
    schedule = cm.plan(stack(), (table(),), budget="100%", fuse=True, time_limit=QUICK)
    assert ("fuse" in schedule.rewrites) == expected == ("No kernels of Sequential are fused" not in caplog.text)


def test_a_compiler_that_fails_is_an_error(monkeypatch, empty_cache):
    def fail(*_):
        raise RuntimeError("no header")

    monkeypatch.setattr(kernels, "_forms", {})
    monkeypatch.setattr("checkmate_py._torch.private_inductor.compile_function", fail)
    with pytest.raises(cm.CheckmateError, match=r"compiles none.*no header"):
        optimized(stack(), "80%", fuse=True)(table())


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"exact": True}, "exact=True"), ({"capture": "live"}, "live"), ({"solver": "dtr"}, "dtr"), ({"fuse": 1}, "True")],
)
def test_fuse_is_refused_where_it_cannot_be_had(options, cause):
    with pytest.raises(cm.CheckmateError, match=f"`fuse.*{cause}"):
        cm.optimize(perceptron(), "80%", **{"fuse": True, **options})


def test_fuse_is_refused_without_a_trace_or_a_fused_schedule():
    model = Lambda(lambda self, x: self.net(x) * float(x.max()), net=perceptron(1))
    with pytest.raises(cm.CheckmateError, match="`fuse=True` needs a trace"):
        optimized(model, fuse=True)(table())
    schedule = cm.plan(model.net, (table(),), budget="100%", time_limit=QUICK)
    with pytest.raises(cm.CheckmateError, match="no fused kernels"):
        cm.optimize(model.net, schedule=schedule, fuse=True)


def test_fuse_is_refused_without_a_compiler(no_compiler):
    with pytest.raises(cm.CheckmateError, match=r"no C\+\+ compiler"):
        optimized(stack(), fuse=True)(table())


def test_the_kernels_tanh_is_right_to_rounding_and_saturates():
    tanh = meaning(torch.ops.aten.tanh.default)
    x = torch.cat([torch.linspace(-15, 15, 200_000), torch.logspace(-30, 30, 1000)])
    torch.testing.assert_close(tanh(x).double(), x.double().tanh(), rtol=4e-7, atol=0)
    assert torch.equal(tanh(x[x.abs() > 10]), x[x.abs() > 10].sign())
    special = torch.tensor([math.nan, math.inf, -math.inf, 0])
    torch.testing.assert_close(tanh(special), special.tanh(), rtol=0, atol=0, equal_nan=True)


def layout_of(x):
    return Layout(tuple(x.shape), x.stride(), x.dtype, x.device, x.storage_offset())


@pytest.mark.parametrize("seed", range(40))
def test_view_ops_give_what_strides_give(seed):
    rng, shape = random.Random(seed), (2, 3, 4, 6)
    base = torch.randn(shape).permute(rng.sample(range(4), 4))
    view = base if seed % 2 else base.as_strided((6, 2, 12), (24, 12, 1))
    for _ in range(3):
        dim = rng.randrange(view.ndim)
        start = rng.randrange(view.shape[dim])
        view = rng.choice([view.transpose(0, dim), view.narrow(dim, start, view.shape[dim] - start), view[None]])
    view = view[..., None].expand(*view.shape, 1 + seed % 3)
    got = base.contiguous()
    for function, args in views.steps_to(layout_of(base), layout_of(view)):
        got = function(got, *args)
    assert torch.equal(got, view)


def test_a_pattern_has_a_symbol_only_for_what_does_not_follow():
    def numbers(batch, length, scale):
        return [batch, length, length - 1, 64, 64 * length, batch * length * 3, scale]

    pattern = Pattern([numbers(2, 50, 0.5), numbers(4, 31, 0.25), numbers(3, 17, 0.5)])
    assert (len(pattern.symbols), pattern.floats) == (2, [6])
    assert pattern.gives(numbers(9, 1000, math.pi)) and not pattern.gives([2, 50, 49, 64, 3200, 301, 0.5])
