"""Regions that run in slices of their rows, against eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
from checks import QUICK, assert_same, assert_trains_as_eager, capture, optimized, peak_of
from models import Lambda
from torch import nn

import checkmate_py as cm
from checkmate_py._rewrites import slicing

CLASSES = 53
WEIGHTS = torch.linspace(0.1, 2, CLASSES)


def plain(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


def picked(each, labels):
    return each.gather(-1, labels[..., None])[..., 0]


def scores(logits, labels):
    return picked(logits.log_softmax(-1), labels).sum(1)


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
    "preference": lambda z, y: -F.logsigmoid(scores(z[:, :-1], y[:, 1:]).diff() / 9).mean(),
    "clipped ratios": lambda z, y: (picked(z.log_softmax(-1), y) + 4).exp().clamp(0.8, 1.2).mean(),
    "logsumexp": lambda z, y: (z.logsumexp(-1) - picked(z, y)).mean() + z.logsumexp(-1).square().mean(),
    "entropy": lambda z, y: plain(z, y) + (z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean(),
    "accuracy": lambda z, y: plain(z, y) + (z.argmax(-1) == y).double().mean(),
    "top five": lambda z, y: plain(z, y) + (z.detach().topk(5).indices == y[..., None]).any(-1).double().mean(),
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
    names = [node.name for node in slicing.apply(graph, slicing.worthwhile(graph)["loss-head"]).nodes]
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
    assert not slicing.worthwhile(capture(language_model(loss), torch.randint(CLASSES, (3, 23)))[0].graph)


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


def logits_model(words=CLASSES):
    return nn.Sequential(nn.Embedding(words, 8), nn.Tanh(), nn.Linear(8, words))


def distillation(self, ids):
    with torch.no_grad():
        taught = (self.teacher(ids) / 2).log_softmax(-1)
    logits = self.student(ids)
    divergence = F.kl_div((logits / 2).log_softmax(-1), taught, log_target=True, reduction="batchmean")
    return divergence + plain(logits, ids)


def preference(self, ids):
    with torch.no_grad():
        reference = scores(self.teacher(ids)[:, :-1], ids[:, 1:])
    return -F.logsigmoid((scores(self.student(ids)[:, :-1], ids[:, 1:]) - reference).diff() / 9).mean()


@pytest.mark.parametrize("loss", [distillation, preference])
def test_a_function_of_two_models_never_holds_the_logits_of_either(loss):
    eager, ids = Lambda(loss, student=logits_model(2000), teacher=logits_model(2000)), torch.randint(2000, (4, 128))
    twin, logits_bytes = copy.deepcopy(eager), ids.numel() * 2000 * 4
    planned = cm.optimize(lambda ids: loss(twin, ids), logits_bytes // 2, time_limit=QUICK)
    for function in (eager, planned):
        function(ids).backward()
    assert_same(*([p.grad for p in model.parameters()] for model in (twin, eager)), 1e-5)
    twin.zero_grad()
    assert peak_of(Lambda(lambda _, ids: planned(ids), twin=twin), ids) <= logits_bytes // 2


@pytest.mark.parametrize("loss", [distillation, lambda self, ids: distillation(self, ids).square() + self.shift(ids)])
def test_a_teacher_may_move_before_backward(loss):
    def script(model):
        found = model(ids)
        for weight in model.teacher.parameters():
            weight.detach().mul_(0.5)
        found.backward()

    ids, shift = torch.randint(CLASSES, (3, 23)), Lambda(lambda _, ids: ids.double().mean())
    model = Lambda(loss, student=logits_model(), teacher=logits_model(), shift=shift)
    assert_trains_as_eager(model.double(), script, 1e-12)


@pytest.mark.parametrize("name", ["plain", "preference"])
def test_a_projection_with_lora_is_sliced(name):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["head"], init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, language_model(LOSSES[name]))
    assert sliced(assert_trains_as_eager(model, lambda m: m(torch.randint(CLASSES, (3, 23))).backward(), 1e-5))


def gated(self, x):
    return self.down(F.silu(self.gate(x)) * self.up(x))


MLPS = {
    "gated": lambda: Lambda(gated, gate=nn.Linear(8, 512), up=nn.Linear(8, 512, False), down=nn.Linear(512, 8)),
    "gelu": lambda: nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8)),
    "in place": lambda: nn.Sequential(nn.Linear(8, 512), nn.ReLU(True), nn.Linear(512, 8)),
    "one projection": lambda: nn.Sequential(
        nn.Linear(8, 1024), Lambda(lambda _, x: torch.mul(*x.chunk(2, -1))), nn.Linear(512, 8)
    ),
    "glu": lambda: nn.Sequential(nn.Linear(8, 1024), nn.GLU(), nn.Linear(512, 8)),
    "dropout": lambda: nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Dropout(0.3), nn.Linear(512, 8)),
}


def two_mlps(name):
    return Lambda(lambda self, x: self.b(x + self.a(x)).square().mean(), a=MLPS[name](), b=MLPS[name]())


@pytest.mark.parametrize("name", MLPS)
def test_an_mlp_in_slices_trains_as_eager_at_changing_lengths(name, device):
    def script(model):
        losses = [model(torch.randn(2, length, 8, device=device).double()) for length in (301, 287, 150)]
        sum(losses).backward()
        return losses

    ours = assert_trains_as_eager(two_mlps(name).double().to(device), script, 1e-12)
    assert len(cm.schedules(ours)[0].rewrites["row-slices"]) == 2


def test_an_mlp_in_slices_needs_less_than_one_hidden_layer():
    model, x = two_mlps("gated"), torch.randn(4, 512, 8)
    hidden_bytes = 4 * 512 * 512 * 4
    assert peak_of(optimized(model, hidden_bytes // 2), x) <= hidden_bytes // 2
    with pytest.raises(cm.BudgetTooSmall):
        optimized(model, 2 * hidden_bytes, without=["row-slices"])(x)


def test_slices_under_autocast_sum_the_weights_gradients_no_worse_than_eager():
    def gradient(model, x, is_cast):
        with torch.autocast("cpu", enabled=is_cast):
            loss = model(x)
        return torch.autograd.grad(loss, model.a.up.weight)[0]

    model, x = two_mlps("gated"), torch.randn(4, 512, 8) + 1
    ours, true = optimized(model), gradient(copy.deepcopy(model).double(), x.double(), False)
    error, eagers = ((gradient(each, x, True) - true).norm() for each in (ours, model))
    assert "row-slices" in cm.schedules(ours)[0].rewrites
    assert error <= 1.2 * eagers
