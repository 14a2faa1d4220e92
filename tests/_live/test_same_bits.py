"""A live model trains as eager does, bit for bit, whatever its Python and its kernels do."""

import copy
import ctypes
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from checks import Dispatched, assert_same, train
from live_checks import assert_same_bits, live, outcome
from models import Lambda, convnet, images, loss_of, perceptron, random_model, table
from torch import nn
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import checkmate_py as cm


def around(middle, **parts):
    return Lambda(lambda m, x: m.back(middle(m, m.front(x)).sin()), front=perceptron(3), back=perceptron(3), **parts)


def one_step(model):
    loss_of(output := model(table())).backward()
    return output


@pytest.mark.parametrize("seed", range(8))
def test_random_models(seed):
    model = random_model(random.Random(seed), 8)
    assert_same_bits(model, lambda m: train(m, [torch.randn(size, 4, 8, 8) for size in (16, 5, 24)]), replays=False)


def test_norms_move_their_statistics_once_and_dropout_draws_the_same():
    assert_same_bits(convnet(6, dropout=0.3), lambda m: train(m, [images(), images()]))


def pick_layers(m, hidden):
    for at in random.sample(range(4), 2):
        hidden = m.extra[at](hidden)
    return hidden * torch.from_numpy(numpy.random.uniform(0.5, 1.5, 16)).float()


def write_to_views(_, hidden):
    hidden = hidden * 2
    hidden[:, :4].add_((hidden[:, 4:8] + 1).cos()).tanh_()
    return hidden


def mask_a_weight(m, hidden):
    m.extra[0][0].weight.data *= torch.ones(16, 16).tril()
    return m.extra[0](hidden)


def change_a_saved_tensor_through_data(_, hidden):
    result = hidden.tanh()
    result.data.mul_(0.5)
    return result


def reuse_a_numpy_array(_, hidden):
    scale = numpy.ones(16, numpy.float32)
    hidden = (hidden + torch.from_numpy(scale)).exp()
    scale[:] = 7
    return hidden


compiled = torch.compile(lambda x: x.cos().cos(), backend="aot_eager", fullgraph=True)

MIDDLES = {
    "branch": lambda m, h: m.extra[0](h) if h.mean() > 0.28 else m.extra[1](h),
    "python's and numpy's generators": pick_layers,
    "rows by value": lambda m, h: h.index_put((rows := h[:, 0] > 0,), m.extra(h[rows])),
    "top k": lambda _, h: h * h.topk(3).values.sum(1, keepdim=True) * h.max().item(),
    "views": write_to_views,
    "a weight through data": mask_a_weight,
    "a saved tensor through data": change_a_saved_tensor_through_data,
    "a numpy array": reuse_a_numpy_array,
    "complex": lambda _, h: (torch.fft.fft(h).conj() * torch.exp(1j * h)).conj().imag,
    "another dtype's view": lambda _, h: h * (h.detach().exp().view(torch.int32) % 3),
    "rrelu": lambda _, h: F.rrelu(h, training=True),
    "out=": lambda _, h: h * torch.cos(h.detach(), out=torch.empty(0)),
    "a sparse product": lambda _, h: torch.sparse.mm(torch.eye(len(h)).roll(1, 0).to_sparse(), h),
    "a nested tensor": lambda _, h: torch.nested.as_nested_tensor([h[:9], h[9:]], layout=torch.jagged).cos().values(),
    "a list in place": lambda _, h: torch._foreach_mul_([h := h * 1], 2.0)[0],
    "a module made on the spot": lambda _, h: nn.BatchNorm1d(16)(h),
    "compiled": lambda _, h: compiled(h),
    "vmap": lambda m, h: torch.vmap(m.extra[0])(h),
    "checkpoint": lambda m, h: checkpoint(m.extra, h, use_reentrant=False),
    "reentrant checkpoint": lambda m, h: checkpoint(m.extra, h, use_reentrant=True),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_python_runs_as_it_is_written(name):
    assert_same_bits(around(MIDDLES[name], extra=perceptron(4)), lambda m: [one_step(m) for _ in range(3)])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind):
    def forward(m, x):
        for layer in m.layers:
            packed = nn.utils.rnn.pack_padded_sequence(x, [6, 6, 5, 2])
            x = x + layer(x)[0] + nn.utils.rnn.pad_packed_sequence(layer(packed)[0])[0]
        return x

    model = Lambda(forward, layers=nn.ModuleList(kind(8, 8, 2, dropout=0.2) for _ in range(2)))
    assert_same_bits(model, lambda m: loss_of(m(torch.randn(6, 4, 8))).backward())


def test_a_models_own_generator():
    def noisy(m, hidden):
        return hidden * torch.randn(hidden.shape, generator=m.generator) + torch.poisson(hidden.exp(), m.generator)

    def script(m):
        m.generator = torch.Generator().manual_seed(1)
        return one_step(m), m.generator.get_state()

    assert_same_bits(around(noisy), script)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_masks_are_drawn_as_in_eager(dtype):
    def masked(m, hidden):
        wide = hidden.to(dtype)
        own, part = torch.empty_like(wide).bernoulli_(0.3, generator=m.generator), wide.new_empty(len(wide), 32)
        part[:, 1::2].bernoulli_(0.6)
        return (F.dropout(wide.t(), 0.2).t() * F.dropout1d(wide) * own * part[:, 1::2]).float()

    def script(m):
        m.generator = torch.Generator().manual_seed(1)
        return one_step(m), m.generator.get_state()

    assert_same_bits(around(masked), script)


def test_autocast_with_weights_that_are_used_twice():
    def script(m):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(m(table(64))) + loss_of(m(table(64)))
        loss.backward()

    assert_same_bits(perceptron(6), script)


# Kernels that the dispatcher does not see


def through_numpy(source, target):
    numpy.cos(source.detach().numpy(), out=target.detach().numpy())


def through_a_pointer(source, target):
    result = source.detach().cos()
    ctypes.memmove(target.data_ptr(), result.data_ptr(), target.nbytes)


def as_an_extension_does(source, target):
    """Python's ways to a tensor's memory are all left alone."""
    with torch._C._DisableTorchDispatch():
        target.data.copy_(source.detach().cos())


@pytest.mark.parametrize("kernel", [through_numpy, through_a_pointer, as_an_extension_does])
@pytest.mark.parametrize("fresh", [torch.empty_like, torch.zeros_like, torch.clone, None])
def test_a_custom_function_whose_kernel_writes_unseen(kernel, fresh):
    class Cosine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.sin())
            kernel(x, result := fresh(x) if fresh else x)
            if not fresh:
                ctx.mark_dirty(x)
            return result

        @staticmethod
        def backward(ctx, gradient):
            return -gradient * ctx.saved_tensors[0]

    assert_same_bits(around(lambda _, h: Cosine.apply(h * 2).t().exp().t()), one_step)


@pytest.mark.parametrize(
    "kernel, fresh", [(through_a_pointer, torch.zeros_like), (as_an_extension_does, torch.empty_like)]
)
def test_a_kernel_outside_any_function(kernel, fresh):
    def middle(_, hidden):
        kernel(hidden, gate := fresh(hidden))
        return hidden * gate

    assert_same_bits(around(middle), one_step)


@torch.library.custom_op("checkmate_tests::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + torch.randn_like(x)


jitter.register_autograd(lambda _, gradient: gradient)


def test_an_unknown_op_runs_once():
    ours = assert_same_bits(around(lambda _, h: jitter(h)), one_step)
    with Dispatched() as dispatched:
        one_step(ours)
    assert len(dispatched.batches("jitter")) == 1 < len(dispatched.batches("addmm")) - 6


def test_a_custom_backward_runs_once_and_may_overwrite_what_it_saved():
    runs = []

    class Thrifty(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            runs.append(1)
            return ctx.saved_tensors[0].mul_(gradient).mul_(2)

    def middle(_, hidden):
        shared = hidden * 3
        return (shared + 1).sin() + Thrifty.apply(shared)

    assert_same_bits(around(middle), one_step)
    assert len(runs) == 4


# Other tensors, and other derivatives


class Tagged(torch.Tensor):
    """As MONAI's MetaTensor is: real memory, and Python around each call."""


def test_tensor_subclasses():
    def tagged(m):
        output = m(table().as_subclass(Tagged))
        loss_of(output).backward()
        return type(output), output.as_subclass(torch.Tensor)

    def wrapped(m):
        x = TwoTensor(table(), table()).requires_grad_()
        (gradient,) = torch.autograd.grad(m(x).sum(), x)
        return gradient.a, gradient.b

    assert_same_bits(perceptron(6), tagged)
    assert_same_bits(perceptron(6), wrapped, replays=False)


def test_sparse_inputs_and_gradients():
    def forward(m, ids, features):
        return m.net(m.embedding(ids) + torch.sparse.mm(features, m.embedding.weight.detach()))

    def script(m):
        loss_of(m(torch.randint(40, (512,)), (torch.rand(512, 40) > 0.9).float().to_sparse_csr())).backward()

    assert_same_bits(Lambda(forward, net=perceptron(6), embedding=nn.Embedding(40, 16, sparse=True)), script)


def penalty_of(net, x):
    loss = loss_of(net(x.requires_grad_()))
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    return loss + 1e3 * slope.square().sum()


def test_a_gradient_penalty_outside_and_inside_the_model():
    assert_same_bits(perceptron(6), lambda m: penalty_of(m, table()).backward())
    assert_same_bits(
        Lambda(lambda m, x: penalty_of(m.net, x), net=perceptron(3)), lambda m: m(table()).backward(), "70%"
    )


def test_forward_mode_derivatives():
    def script(m):
        with forward_ad.dual_level():
            output, tangent = forward_ad.unpack_dual(m(forward_ad.make_dual(table(), table())))
        (loss_of(output) + loss_of(tangent)).backward()
        return tangent

    assert_same_bits(nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(16, 16), nn.GELU()))), script)


def test_torch_funcs_grad_is_refused_with_a_way_out():
    model = live(around(lambda m, h: torch.func.grad(lambda y: y.sin().sum())(h)))
    with pytest.raises(cm.CheckmateError, match="create_graph=True"):
        model(table())


# What happens around the call


def test_heads_in_any_order_and_more_than_once():
    def forward(m, x):
        return m.a(x), m.b(x), m.c(x)

    def script(m):
        a, b, c = m(table())
        for output, retain in ((a, False), (c, True), (b, False), (c, False)):
            loss_of(output).backward(retain_graph=retain)

    assert_same_bits(Lambda(forward, a=perceptron(4), b=perceptron(4), c=perceptron(4)), script)


def test_an_output_that_the_caller_changes_or_hooks():
    def forward(m, x):
        hidden = m.front(x) * 2
        m.aux = m.side(hidden + 1).abs().mean()
        return m.back(hidden + 1), hidden

    def script(m):
        output, hidden = m(table())
        hidden.register_hook(lambda gradient: gradient / 3)
        (loss_of(output) + loss_of(hidden.mul_(5)) + m.aux).backward()

    assert_same_bits(Lambda(forward, front=perceptron(3), back=perceptron(3), side=perceptron(2)), script)


def test_a_buffer_and_a_teacher_that_move_before_backward():
    def forward(m, x):
        return m.student(x - m.centre) * m.teacher(x).softmax(-1)

    def script(m):
        output = m(table())
        for tensor in (m.centre, *m.teacher.parameters()):
            tensor.data.add_(0.1)
        loss_of(output).backward()

    model = Lambda(forward, student=perceptron(6), teacher=perceptron(2).requires_grad_(False))
    model.register_buffer("centre", torch.zeros(16))
    assert_same_bits(model, script)


def test_an_input_that_forward_changes_after_reading_it():
    def forward(m, x):
        hidden = m.net((x + m.shift).sin())
        return hidden * x.mul_(2)

    assert_same_bits(Lambda(forward, net=perceptron(6), shift=nn.Parameter(torch.ones(16))), one_step)


def change_a_saved_tensor(_, hidden):
    return hidden.exp().add_(1)


def test_what_eager_refuses_as_changed_in_place_is_refused():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        one_step(live(around(change_a_saved_tensor)))
    for changed in ("weight", "output"):
        model = live(nn.Sequential(perceptron(4), nn.Sigmoid()))
        output = model(table())
        with torch.no_grad():
            (model[0][2][0].weight if changed == "weight" else output).add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()


def test_outer_hooks_get_what_is_kept():
    sizes = []

    def script(m):
        sizes.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or [t.clone()], lambda t: t[0]):
            output = m(table())
        loss_of(output).backward()

    model = perceptron(8)
    script(copy.deepcopy(model))
    all_bytes = sum(sizes)
    script(assert_same_bits(model, script, "60%"))
    assert 0.1 * all_bytes < sum(sizes) < 0.6 * all_bytes


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_model(reentrant):
    def script(m):
        x = table().requires_grad_()
        for _ in range(2):
            x = checkpoint(lambda y: m(y).sin(), x, use_reentrant=reentrant)
        loss_of(x).backward()

    assert_same_bits(perceptron(6), script)


def test_an_error_in_forward_arrives_as_it_is_and_leaves_nothing_behind():
    model, before = (
        around(lambda m, h: h[:, : m.width], width=3),
        (dict(vars(torch.Tensor)), dict(vars(torch.utils.checkpoint))),
    )
    ours = live(model)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        ours(table())
    assert (dict(vars(torch.Tensor)), dict(vars(torch.utils.checkpoint))) == before
    assert not nn.modules.module._global_forward_hooks and not torch._C._len_torch_dispatch_stack()
    model.width = ours.width = 16
    assert_same(outcome(ours, one_step), outcome(model, one_step), 0)
