import copy
import random
import tempfile

import numpy
import pytest
import torch
import transformers
from checks import QUICK, assert_same, optimized, peak_of
from models import Lambda, Scored, convnet, images, perceptron, table
from torch import nn
from torch.utils.checkpoint import checkpoint

import checkmate_py as cm
from checkmate_py._frontend.planned import planned_forwards
from checkmate_py._graph import runtime


@pytest.mark.parametrize("exact", [True, False])
def test_a_sound_plan_passes_and_its_peak_is_the_measured_one(exact, device):
    eager, x = Scored(convnet(4, 0.2)).to(device), images(device=device)
    ours = optimized(eager, exact=exact)
    verdict = cm.verify(ours, (x,))
    assert verdict and verdict.drift <= (0 if exact else 1)
    assert verdict.peak_bytes == pytest.approx(peak_of(ours, x), abs=2048)
    assert verdict.eager_peak_bytes == pytest.approx(peak_of(eager, x), rel=0.01)
    assert "within the budget" in str(verdict)


def test_everything_is_left_as_it_was():
    def forward(self, x, *, gain):
        self.calls += 1
        self.total = self.total + x.detach().sum()
        return self.net(x.mul_(2)) * gain

    model = optimized(Lambda(forward, net=convnet(2, 0.5), calls=0, total=nn.Buffer(torch.zeros(()))), "200%")
    x, gain, steps = images(), torch.ones((), requires_grad=True), []
    model.net[0].weight.grad = torch.ones_like(model.net[0].weight)
    model.net[0].bias.register_post_accumulate_grad_hook(steps.append)

    def state():
        gradients = [p.grad for p in (*model.parameters(), gain)]
        versions = [p._version for p in model.parameters()]
        generators = torch.get_rng_state(), random.getstate()
        return copy.deepcopy((dict(model.state_dict()), gradients, versions, x, model.calls, generators, steps))

    before = state()
    assert cm.verify(model, (x,), {"gain": gain})
    assert_same(state(), before, 0)


def test_weights_that_forward_rebinds_and_the_models_own_generators_are_left_as_they_were():
    def forward(self, x):
        self.net.weight.data = self.net.weight.data.clamp(-0.1, 0.1)
        return self.net(x) * self.python.random() * self.modern.random() * self.legacy.rand() * numpy.random.rand()

    own = {"python": random.Random(0), "modern": numpy.random.default_rng(0), "legacy": numpy.random.RandomState(0)}
    model = optimized(Lambda(forward, net=nn.Linear(16, 16), **own), "200%", capture="live")
    weight, shared = model.net.weight.detach().clone(), copy.deepcopy(numpy.random.mtrand._rand)
    assert cm.verify(model, table()).drift == 0
    assert torch.equal(model.net.weight, weight) and numpy.random.rand() == shared.rand()
    assert [getattr(model, name).random() for name in own] == [generator.random() for generator in own.values()]


def test_lazy_layers_are_verified_and_then_draw_eagers_first_weights():
    def build():
        return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(8))

    eager, model, x = build(), cm.optimize(build(), "200%", exact=True, time_limit=QUICK), table()
    verdict = cm.verify(model, x)
    assert verdict and verdict.drift == 0
    assert model[0].has_uninitialized_params()
    seen = []
    for twin in (model, eager):
        torch.manual_seed(5)
        for _ in range(2):
            twin(x).square().sum().backward()
        seen.append((repr(twin), dict(twin.state_dict()), [weight.grad for weight in twin.parameters()]))
    assert_same(*seen, 0)


def test_the_tensors_of_a_returned_object_are_compared():
    model = optimized(Lambda(lambda self, x: torch.distributions.Normal(self.net(x), 1.0), net=perceptron(1)), "200%")
    assert cm.verify(model, table())
    model.register_forward_hook(lambda _, args, normal: setattr(normal, "scale", normal.scale + is_planned(model)))
    verdict = cm.verify(model, table())
    assert not verdict and verdict.worst == "output scale"


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_updates_a_buffer_twice_in_eager_is_no_fault(reentrant):
    def forward(self, x):
        return checkpoint(self.norm, self.net(x), use_reentrant=reentrant)

    model = optimized(Lambda(forward, net=perceptron(1), norm=nn.BatchNorm1d(16)), "200%")
    assert cm.verify(model, table())
    model.norm.bias.register_hook(lambda gradient: gradient * (1 + is_planned(model)))
    verdict = cm.verify(model, table())
    assert not verdict and verdict.worst == "gradient of norm.bias"


def test_a_scripted_part_keeps_its_buffers():
    model = cm.optimize(nn.Sequential(perceptron(1), torch.jit.script(nn.BatchNorm1d(16))), "200%", time_limit=QUICK)
    assert cm.verify(model, table())
    assert model[1].num_batches_tracked == 0


def is_planned(model):
    return not planned_forwards(model)[0].is_bypassed


@pytest.mark.parametrize(
    ("slip", "worst"),
    [
        (lambda model, x: random.random(), "Python's generator"),
        (lambda model, x: numpy.random.rand(), "NumPy's generator"),
        (lambda model, x: torch.rand(1), "the cpu generator"),
        (lambda model, x: model.own.random(), "generator own"),
        (lambda model, x: x.data.neg_(), "value of input 0"),
        (lambda model, x: model.unused.data.add_(1), "value of unused"),
    ],
)
def test_a_draw_or_a_write_that_eager_does_not_make_is_a_fault(slip, worst, device):
    members = {"net": nn.Linear(16, 16), "own": numpy.random.default_rng(0), "unused": nn.Parameter(torch.ones(1))}
    model = optimized(Lambda(lambda self, x: self.net(x), **members).to(device), "200%", exact=True)

    def hook(_, args):
        if is_planned(model):
            slip(model, *args)

    model.register_forward_pre_hook(hook)
    verdict = cm.verify(model, table(device=device))
    assert verdict.drift > 1 and verdict.worst == worst


def test_dropped_logits_are_not_missed_but_the_loss_is_compared():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))
    model, tokens = optimized(llama, drop_logits=True), torch.randint(256, (2, 64))
    assert cm.verify(model, kwargs={"input_ids": tokens, "labels": tokens})
    model.register_forward_hook(lambda _, args, output: {"loss": output.loss + is_planned(model)})
    verdict = cm.verify(model, kwargs={"input_ids": tokens, "labels": tokens})
    assert not verdict and verdict.worst == "output loss"


def test_a_temporary_file_without_room_is_refused_and_nothing_is_lost(monkeypatch, tmp_path):
    model = optimized(Scored(convnet(1)), "200%")
    model.net[0].bias.register_hook(lambda gradient: gradient + is_planned(model))
    before = copy.deepcopy(model.state_dict())
    (tmp_path / "full").touch()
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: (tmp_path / "full").open("rb"))
    with pytest.raises(cm.CheckmateError, match="TMPDIR"):
        cm.verify(model, images())
    assert_same(model.state_dict(), before, 0)
    assert is_planned(model)


def test_rounding_under_autocast_is_no_fault():
    with torch.autocast("cpu", torch.bfloat16):
        assert cm.verify(optimized(Scored(convnet(3))), images())


def test_a_mask_that_is_drawn_again_is_a_fault(monkeypatch):
    monkeypatch.setattr(runtime, "replay", lambda state, device, function, *args: function(*args))
    model = Scored(nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(16, 16), nn.Dropout(0.1)))))
    verdict = cm.verify(optimized(model, without=["intermediate"]), table(4096))
    assert not verdict
    assert "DIFFERS from eager in" in str(verdict)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-3), (torch.float64, 1e-9)])
def test_a_small_fault_is_told_from_rounding(monkeypatch, dtype, error):
    ours, x = optimized(perceptron(3).to(dtype)), table().to(dtype)
    conform = runtime.conform
    monkeypatch.setattr(
        runtime, "conform", lambda t, layout: conform(t, layout).mul_(1 + error * (t.shape == (16, 16)))
    )
    verdict = cm.verify(ours, x)
    assert verdict.drift > 1
    assert verdict.worst.endswith("0.weight")


def test_a_peak_over_the_budget_is_a_fault(monkeypatch):
    ours, x = optimized(Scored(perceptron(3))), table()
    cm.plan(ours, x, budget="min", time_limit=QUICK)
    conform, leaked = runtime.conform, []
    monkeypatch.setattr(runtime, "conform", lambda t, layout: leaked.append(t.clone()) or conform(t, layout))
    verdict = cm.verify(ours, x)
    assert not verdict and verdict.drift <= 1
    assert "OVER" in str(verdict)


def test_the_peak_is_measured_when_eager_does_not_fit():
    def exhaust(model, _):
        if not is_planned(model):
            torch.empty(2**60, dtype=torch.uint8)

    model = optimized(Scored(perceptron(2)))
    model.register_forward_pre_hook(exhaust)
    verdict = cm.verify(model, table())
    assert 0 < verdict.peak_bytes <= verdict.budget_bytes
    assert verdict.drift is verdict.eager_peak_bytes is None
    assert "not compared" in str(verdict)


def test_a_model_without_a_plan_is_refused_and_planned_submodules_have_no_one_budget():
    model = Scored(perceptron(2))
    with pytest.raises(cm.CheckmateError, match="optimize"):
        cm.verify(model, table())
    cm.optimize(model.net, "min", time_limit=QUICK)
    verdict = cm.verify(model, table())
    assert verdict and verdict.budget_bytes is None
