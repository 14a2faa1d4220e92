"""Rewrites, and variants that hold only while a condition does, against eager."""

import copy
import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from checks import QUICK, Dispatched, assert_same, assert_trains_as_eager, capture, peak_of, train, with_steps
from models import Lambda, Scored, convnet, images, random_model
from torch import nn

import checkmate_py as cm
from checkmate_py._measure.stopwatch import Stopwatch
from checkmate_py._rewrites import layout, loss_head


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


CLASSES = 53
WEIGHTS = torch.linspace(0.1, 2, CLASSES)


def plain(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


LOSSES = {
    "plain": plain,
    "sum": lambda z, y: plain(z, y, reduction="sum", ignore_index=3),
    "weights": lambda z, y: plain(z, y, weight=WEIGHTS.to(z), ignore_index=3) * 3,
    "smoothing": lambda z, y: plain(z, y, label_smoothing=0.1, ignore_index=3),
    "smoothing and weights": lambda z, y: plain(z, y, weight=WEIGHTS.to(z), label_smoothing=0.2, ignore_index=3),
    "no reduction": lambda z, y: (plain(z, y, reduction="none") * (y.flatten() % 3)).mean(),
    "shifted": lambda z, y: plain(z[:, :-1].contiguous(), y[:, 1:]),
    "shifted and smoothed": lambda z, y: plain(z[..., :-1, :], y[..., 1:], label_smoothing=0.1),
    "capped": lambda z, y: plain(torch.tanh(z.float() / 3).to(z.dtype) * 3, y),
    "shifted and clamped": lambda z, y: plain(z[:, :-1].clamp(max=1), y[:, 1:]),
    "all ignored": lambda z, y: plain(z, y * 0 - 100),
}


def language_model(loss, bias=True):
    embedding, head = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES, bias=bias)
    if not bias:
        head.weight = embedding.weight
    return Lambda(lambda self, ids: loss(self.head(self.embedding(ids).tanh()), ids), embedding=embedding, head=head)


def sliced(model):
    return all("loss-head" in schedule.rewrites for schedule in cm.schedules(model))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", LOSSES)
def test_the_sliced_loss_head_trains_as_eager(name, bias, device):
    def script(model):
        losses = [model(torch.randint(CLASSES, shape, device=device)) for shape in ((3, 23), (2, 17))]
        (losses[0] * 0.7 + losses[1]).backward(retain_graph=True)
        losses[0].backward()
        return losses

    model = language_model(LOSSES[name], bias).double().to(device)
    assert sliced(assert_trains_as_eager(model, script, 1e-6 if name == "capped" else 1e-12))


def with_backward(change):
    class Changed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return change(grad)

    return Changed.apply


CHANGES = {
    "clipped": lambda grad: grad.clamp(-1e-3, 1e-3),
    "squared": lambda grad: grad * grad,
    "offset": lambda grad: grad + 1e-3,
    "thinned": lambda grad: torch.where(grad.abs() > 1e-4, grad, 0),
    "rounded": lambda grad: grad.div(1e-4, rounding_mode="floor"),
    "filled": lambda grad: grad.masked_fill(torch.arange(grad.shape[-1]) < 9, 1e-3),
    "replaced": lambda grad: torch.ones_like(grad),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_sliced_loss_head_with_a_backward_that_is_not_linear(name):
    changed, ids = with_backward(CHANGES[name]), torch.randint(CLASSES, (3, 23))
    model = language_model(lambda z, y: plain(changed(z)[:, :-1], y[:, 1:])).double()
    assert sliced(assert_trains_as_eager(model, lambda m: (m(ids) * 0.3).backward(), 1e-12))


@pytest.mark.parametrize("loss", [plain, LOSSES["capped"], LOSSES["shifted"]])
def test_a_linear_backward_is_only_scaled(loss):
    graph = capture(language_model(loss), torch.randint(CLASSES, (3, 23)))[0].graph
    names = [node.name for node in loss_head.apply(graph, loss_head.worthwhile(graph)).nodes]
    assert "nll_loss_forward_1.one" in names and "nll_loss_forward_1.backward" not in names


MIXES = {
    "a sum over the rows": (with_backward(lambda grad: grad - grad.sum(0)), False),
    "a product over the rows": (lambda z: z - z.new_full((1, len(z)), 0.1) @ z.detach(), False),
    "another row's sum": (lambda z: z * z.detach().sum(1)[-1], False),
    "its own sum": (lambda z: z * z.sum(1)[:, None], True),
}


@pytest.mark.parametrize("name", MIXES)
def test_a_slice_reads_no_other_slices_rows(name):
    mix, is_sliced = MIXES[name]
    ids = torch.randint(CLASSES, (69,))
    model = language_model(lambda z, y: plain(mix(z), y)).double()
    assert sliced(assert_trains_as_eager(model, lambda m: m(ids).backward(), 1e-12)) == is_sliced


def test_the_rows_that_the_loss_skips_reach_no_sum():
    def forward(self, x, labels):
        return plain((self.head(x)[:-1] + self.shift) / x[:-1, :1].detach().abs(), labels)

    model = Lambda(forward, head=nn.Linear(8, CLASSES), shift=nn.Parameter(torch.zeros(CLASSES))).double()
    batch = torch.randn(33, 8).double(), torch.randint(CLASSES, (32,))
    assert_trains_as_eager(model, lambda m: m(*batch).backward(), 1e-12)


@pytest.mark.parametrize(
    "pool", [nn.FractionalMaxPool2d(2, output_ratio=0.7), nn.MaxPool3d((1, 2, 2))], ids=["fractional", "unbatched"]
)
def test_pooling_that_needs_its_layout_keeps_it(pool, channels_last):
    channels_last(1)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), pool, nn.Conv2d(4, 4, 3))
    ours = assert_trains_as_eager(model.double(), lambda m: train(m, [images().double()]), 1e-9, "300%")
    assert "convolution_2" in cm.schedules(ours)[0].rewrites["layout"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_sliced_loss_head_under_autocast_and_a_loss_scale(dtype, device):
    def script(model):
        with torch.autocast(device, dtype):
            loss = model(torch.randint(CLASSES, (3, 23), device=device))
        (loss * 2**24).backward()
        return loss

    model = language_model(lambda z, y: plain(z.float() * 2**-16, y)).to(device)
    assert sliced(assert_trains_as_eager(model, script, 2e-2))


@pytest.mark.parametrize("loss", [lambda z, y: (plain(z, y), z), lambda z, y: plain(z, y) + z.max()])
def test_logits_that_are_needed_whole_are_left_whole(loss):
    assert not loss_head.worthwhile(capture(language_model(loss), torch.randint(CLASSES, (3, 23)))[0].graph)


def test_a_hugging_face_model_can_drop_its_logits_and_then_never_holds_them(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=16, n_head=2, n_layer=1, vocab_size=4000, bos_token_id=0, eos_token_id=0)
    eager, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(4000, (8, 64))
    call = {"input_ids": ids, "labels": ids, "use_cache": False}
    logits_bytes = ids.numel() * 4000 * 4
    cm.plan(eager, (), call, logits_bytes // 2, drop_logits=True, time_limit=QUICK).save(tmp_path / "s.json")
    ours = cm.optimize(copy.deepcopy(eager), schedule=cm.load(tmp_path / "s.json"))
    outputs = [model(**call) for model in (ours, eager)]
    assert outputs[0].logits is None
    for output in outputs:
        output.loss.backward()
    assert_same(
        *([output.loss, *(p.grad for p in m.parameters())] for output, m in zip(outputs, (ours, eager), strict=True)),
        1e-5,
    )
    ours.zero_grad()
    assert peak_of(Lambda(lambda self, _: self.net(**call).loss, net=ours), ids) <= logits_bytes // 2
    with torch.no_grad():
        assert ours(**call).logits.shape == (8, 64, 4000)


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
