"""The training is the same. Unless a tolerance is given, that means bit for bit."""

import copy
import io
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from checks import assert_same, assert_trains_as_eager, optimized, train
from models import Lambda, convnet, images, loss_of, perceptron, random_model, table
from torch import nn
from torch.utils.checkpoint import checkpoint

import checkmate_py as cm


def recomputed(model):
    (schedule,) = cm.schedules(model)
    return [op for op, runs in Counter(op for op, _ in schedule.steps).items() if runs > 1]


def once(make_input):
    return lambda model: train(model, [make_input()])


@pytest.mark.parametrize("seed", range(12))
def test_random_models(seed, device):
    model = random_model(random.Random(seed), 7).double().to(device)
    tolerance = 1e-9 if seed % 2 or device == "cuda" else 0  # some CUDA backward kernels add in any order
    batches = [torch.randn(6, 4, 8, 8, device=device).double() for _ in range(2)]
    assert_trains_as_eager(model, lambda m: train(m, batches), tolerance)


def test_recomputed_batch_norm_and_dropout_have_their_effects_once(device):
    batches = [images(device=device) for _ in range(3)]
    plain = ["intermediate", "saved-statistics"]  # or masks are kept as bits, and norms are remade by another kernel
    ours = assert_trains_as_eager(convnet(6, 0.3).to(device), lambda m: train(m, batches), without=plain)
    assert any("batch_norm" in op for op in recomputed(ours))
    assert any(op.startswith(("bernoulli", "native_dropout")) for op in recomputed(ours))


def test_a_transformer_with_dropout():
    layers = [nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(2)]
    assert_trains_as_eager(nn.Sequential(*layers), once(lambda: torch.randn(3, 24, 16)))


def test_a_hugging_face_model_that_logs_and_returns_its_logits():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=16, n_head=2, n_layer=2, vocab_size=50, bos_token_id=0, eos_token_id=0)

    def script(model):
        ids = torch.randint(0, 50, (2, 24))
        output = model(input_ids=ids, labels=ids)
        output.loss.backward()
        return output.loss, output.logits

    assert_trains_as_eager(transformers.GPT2LMHeadModel(config).train(), script)


def test_one_norm_used_twice_updates_its_statistics_in_order():
    model = Lambda(lambda s, x: s.norm(s.net(s.norm(x * 3 + 1))), norm=nn.BatchNorm1d(16), net=perceptron())
    assert_trains_as_eager(model, lambda m: train(m, [table(), table()]))


def test_a_buffer_that_is_read_and_then_moved():
    def forward(self, x):
        y = self.net(self.first(x) - self.centre)
        with torch.no_grad():
            self.centre.lerp_(y.mean(0), 0.5)
        return y * self.centre.clone()

    model = Lambda(forward, first=nn.Linear(16, 16), net=perceptron(), centre=nn.Buffer(torch.ones(16)))
    assert_trains_as_eager(model, lambda m: (loss_of(m(table())) + loss_of(m(table()))).backward())


def test_spectral_and_weight_norm():
    wrappers = nn.utils.parametrizations
    model = nn.Sequential(wrappers.spectral_norm(nn.Linear(16, 16)), nn.Tanh(), wrappers.weight_norm(nn.Linear(16, 16)))
    assert_trains_as_eager(model, lambda m: train(m, [table(), table()]))


def test_writes_through_views_and_to_the_output():
    def forward(self, x):
        y = self.net(x) + 0
        y[:, :8] += y[:, 8:]
        y.t()[3].zero_()
        z = torch.zeros_like(y)
        z[::2] = y[1::2].sin()
        return z + y * torch.tensor([2.0] * 16)

    assert_trains_as_eager(Lambda(forward, net=perceptron()), lambda m: loss_of(m(table()).mul_(2)).backward())


def test_an_output_that_is_changed_is_not_used_to_recompute():
    def forward(self, x):
        hidden = self.net(x) + 1
        return hidden, self.top(hidden * 2)

    def script(model):
        hidden, top = model(table())
        (loss_of(hidden.mul_(0.5)) + loss_of(top)).backward()

    ours = assert_trains_as_eager(Lambda(forward, net=perceptron(), top=perceptron()), script)
    assert "mul_1" in recomputed(ours)  # it reads `hidden`, after the caller has halved that


def test_inputs_that_are_views_and_complex_values():
    def forward(self, x):
        spectrum = torch.fft.rfft(self.net(x[:, 2:18]))
        return torch.view_as_real(spectrum * spectrum.conj() + spectrum).flatten(1) + spectrum.imag.sum()

    assert_trains_as_eager(Lambda(forward, net=perceptron()), once(lambda: torch.randn(70, 20)[6:]))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0]


def test_custom_functions_and_the_users_own_checkpoints():
    def forward(self, x):
        return checkpoint(self.b, Reversed.apply(self.a(x)), use_reentrant=False)

    assert_trains_as_eager(Lambda(forward, a=perceptron(2), b=perceptron(2)), once(table))


def test_a_checkpoint_that_changes_python_state_is_traced():
    def block(self, x):
        self.last = "block"
        self.hidden = self.a(x)
        return self.b(self.hidden)

    def script(model):
        model.last = None
        return train(model, [table()]), model.last == "block", model.hidden

    model = Lambda(lambda self, x: checkpoint(block, self, x, use_reentrant=False), a=perceptron(2), b=perceptron(2))
    assert cm.schedules(assert_trains_as_eager(model, script, capture="trace"))[0].recomputed


def test_outputs_without_a_gradient_leave_their_own_weights_without_one(device):
    def forward(self, x):
        hidden = self.trunk(x)
        return {"a": self.a(hidden), "b": self.b(hidden).log(), "best": hidden.argmax(1), "rows": x.shape[0]}

    def script(model):
        output = model(table(device=device))
        loss_of(output["a"]).backward()
        return output

    model = Lambda(forward, trunk=perceptron(), a=nn.Linear(16, 2), b=nn.Linear(16, 2)).to(device)
    assert assert_trains_as_eager(model, script).b.weight.grad is None


def test_weights_with_one_gradient_between_them_do_not_share_it():
    a, b = nn.Parameter(torch.randn(512, 16)), nn.Parameter(torch.randn(512, 16))
    model = Lambda(lambda self, x: self.net(x + (self.a + self.b)), a=a, b=b, net=perceptron(1))
    assert_trains_as_eager(model, lambda m: [loss_of(m(table())).backward() for _ in range(3)])


def test_retain_graph_and_autograd_grad(device):
    def script(model):
        x = images(device=device).requires_grad_()
        output = model(x)
        slope = torch.autograd.grad(output.sum(), [x, model[5].weight], retain_graph=True)
        loss_of(output).backward(retain_graph=True)
        output.mean().backward()
        return slope, x.grad

    assert_trains_as_eager(convnet(dropout=0.2).to(device), script)


def test_a_hook_may_step_each_weight_as_its_gradient_arrives():
    def descend(parameter):
        parameter.detach().sub_(parameter.grad)

    def script(model):
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(descend)
        loss_of(model(table())).backward()

    assert_trains_as_eager(perceptron(6), script)


def test_autocast_modes_and_frozen_layers_are_planned_as_they_come():
    def script(model):
        with torch.autocast("cpu", torch.bfloat16):
            half = model(table(64))
        loss_of(half).backward()
        model[0].requires_grad_(False)
        loss_of(model(table(64))).backward()
        with torch.no_grad():
            return half, model(table(8))

    assert len(cm.schedules(assert_trains_as_eager(perceptron(2), script))) == 2


def test_a_schedule_serves_smaller_shapes_and_a_larger_one_gets_its_own():
    def script(model):
        return train(model, [images(*shape) for shape in ((8, 16), (5, 16), (6, 12), (3, 10))])

    ours = assert_trains_as_eager(convnet(3), script, budget="90%")
    assert len(cm.schedules(ours)) == 1
    ours(images(9, 16))
    assert len(cm.schedules(ours)) == 2


def test_a_decision_is_kept_where_rounding_could_flip_it():
    def forward(self, x):
        y = self.net(x)
        return y.gather(1, y.topk(2, dim=1).indices)

    for exact in (False, True):
        problem = cm.extract(Lambda(forward, net=convnet(1)), (images(),), exact=exact)
        assert [op.once for op in problem.ops if op.name.startswith("topk")] == [not exact]


def test_copies_train_on_their_own():
    model, x = nn.Sequential(*convnet(2)), images()
    ours = optimized(model, exact=True)
    train(ours, [x]), train(model, [x])
    stored = io.BytesIO()
    torch.save(ours, stored)
    copies = [copy.deepcopy(ours), torch.load(io.BytesIO(stored.getvalue()), weights_only=False)]
    train(ours, [x])
    expected = train(model, [x, x])
    for twin in copies:
        assert_same(train(twin, [x, x]), expected, 0)
        assert len(cm.schedules(twin)) == 1


def test_a_planned_submodule_inside_a_planned_or_compiled_model():
    model, x = nn.Sequential(perceptron(2), perceptron(2)), table()
    expected = train(copy.deepcopy(model), [x, x])
    for wrap in (lambda m: m, lambda m: torch.compile(m, backend="eager")):
        outer = copy.deepcopy(model)
        cm.optimize(outer[1], "min", time_limit=0.1, exact=True)
        assert_same(train(wrap(outer), [x, x]), expected, 0)
        assert cm.schedules(outer[1])
    outer = cm.optimize(copy.deepcopy(model), "min", time_limit=0.1, exact=True)
    cm.optimize(outer[1], "min", time_limit=0.1, exact=True)
    assert_same(train(outer, [x, x]), expected, 0)
    assert (len(cm.schedules(outer)), cm.schedules(outer[1])) == (1, [])


@pytest.mark.parametrize(
    ("misuse", "fault"),
    [
        (lambda model, out: (out.sum().backward(), out.sum().backward()), "second time"),
        (lambda model, out: out.sum().backward(create_graph=True), "differentiated twice"),
        (lambda model, out: (model.net[1][0].weight.detach().add_(1), out.sum().backward()), "inplace operation"),
        (lambda model, out: out.mul_(2).sum().backward(), "inplace operation"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using backward")
def test_what_cannot_be_right_is_an_error_and_the_model_still_works(misuse, fault):
    model = optimized(Lambda(lambda self, x: F.sigmoid(self.net(x)), net=perceptron(2)), capture="trace")
    with pytest.raises(cm.CheckmateError, match=fault):
        misuse(model, model(table()))
    train(model, [table()])
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_fifty_lengths_take_few_solves_and_stay_within_the_budget():
    layers = [nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(2)]
    lengths = [60, *random.Random(0).sample(range(1, 60), 49)]
    batches = [torch.randn(3, length, 8) for length in lengths]
    model = Lambda(lambda self, x: self.net(x)[:, 0:, :], net=nn.Sequential(*layers))
    ours = assert_trains_as_eager(model, lambda m: train(m, batches), budget="70%")
    assert len(cm.schedules(ours)) <= 2  # a length of one takes other ops
    assert all(cm.verify(ours, batch).peak_bytes <= cm.schedules(ours)[0].budget_bytes for batch in batches[::12])


def test_a_workspace_that_grows_at_a_batch_of_one_is_repaired():
    model = nn.Sequential(nn.Conv3d(4, 16, 3, padding=1), nn.ReLU(), nn.Conv3d(16, 4, 3, padding=1))
    ours = optimized(model, "100%")
    verdicts = [cm.verify(ours, torch.randn(batch, 4, 16, 16, 16)) for batch in (2, 1)]
    assert all(verdicts)
    assert verdicts[0].budget_bytes == verdicts[1].budget_bytes


@pytest.mark.parametrize("chance", [0.0, 0.5])
def test_layer_drop_is_traced_when_it_is_off_and_has_no_trace_when_it_is_on(chance):
    def forward(self, x):
        for layer in self.net:
            x = x if torch.rand([]) < chance else layer(x)
        return x

    model = Lambda(forward, net=perceptron(3))
    if chance:
        with pytest.raises(cm.CheckmateError, match=r"test_training\.py"):
            optimized(model, capture="trace")(table())
    else:
        assert_trains_as_eager(model, lambda m: train(m, [table(), table()]))


def test_a_draw_that_was_changed_can_be_below_zero():
    def forward(self, x):
        draw = torch.rand([])
        draw.view(1).sub_(0.5)
        return x if draw < 0 else self.net(x)

    with pytest.raises(cm.CheckmateError, match="branching"):
        optimized(Lambda(forward, net=perceptron(1)), capture="trace")(table())


def test_python_side_effects_hooks_and_changing_arguments():
    def forward(self, batch, *, gain):
        y = self.net(batch["x"]) * gain
        self.aux = y.abs().mean()
        return {"y": y, "none": None}

    def script(model):
        for gain in (1.0, 2.5, 2.5):
            (loss_of(model({"x": table()}, gain=gain)["y"]) + model.aux).backward()
            if gain > 1:
                model.net[0].register_forward_hook(lambda _, __, output: output.flip(-1))
        del model.aux

    assert_trains_as_eager(Lambda(forward, net=perceptron(2)), script, budget="200%")


def test_the_gradients_of_slices_are_summed_in_place(device):
    def forward(self, x):
        y = self.net(x).view(-1, 4, 4)
        return y[:, 0] * y[:, -1] + y[:, 1:3].sum(1) + y[:, ::3].mean(1)

    model, x = Lambda(forward, net=perceptron(1)).double().to(device), table(device=device).double()
    (schedule,) = cm.schedules(assert_trains_as_eager(model, lambda m: train(m, [x]), 1e-12))
    assert not any(op.startswith("select_backward") for op, _ in schedule.steps)
