"""Each variant against the op that it replaces, on the values of a real step."""

import copy
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from checks import capture
from models import Lambda
from torch import nn

import checkmate_py as cm
from checkmate_py._execute.codegen import standalone
from checkmate_py._variants import PROVIDERS, draws, norm_kernels, threads

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2e-2}


def after_a_layer(function, **members):
    """So that the input of the op under test is a value of the graph, and needs a gradient."""
    return Lambda(lambda self, x: function(self, x * self.gain), gain=nn.Parameter(torch.tensor(1.5)), **members)


def layer(module):
    return after_a_layer(lambda self, x: self.layer(x), layer=module)


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def norm(kind, channels, **options):
    module = kind(channels, **options)
    for parameter in module.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter[::2] *= -1
    return module


CONVOLUTIONS = [
    (layer(nn.Conv2d(4, 6, 3, padding=1)), (5, 4, 9, 7)),
    (layer(nn.Conv2d(4, 6, 1, bias=False)), (3, 4, 33, 35)),
    (layer(nn.Conv2d(4, 6, 1, stride=2)), (18, 4, 7, 7)),
    (layer(nn.Conv2d(8, 6, (3, 2), stride=(2, 3), padding=(2, 0), dilation=(2, 1), groups=2)), (5, 8, 11, 13)),
    (after_a_layer(lambda self, x: self.c(last(x)), c=nn.Conv2d(4, 4, 3, padding=1)), (2, 4, 35, 33)),
    (after_a_layer(lambda self, x: self.c(x[:, 1:, ::2]), c=nn.Conv2d(4, 4, 2)), (3, 5, 9, 6)),
    (layer(nn.Conv2d(4, 8, 3, groups=4)), (5, 4, 6, 6)),
    (layer(nn.Conv1d(3, 5, 4, stride=3, padding=2)), (7, 3, 20)),
    (layer(nn.Conv3d(2, 3, 3, stride=(1, 2, 1), padding=1)), (2, 2, 5, 6, 7)),
    (layer(nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2)), (5, 4, 5, 6)),
    (after_a_layer(lambda self, x: self.c(last(x)), c=nn.Conv2d(4, 6, 1)), (3, 4, 5, 7)),
    (layer(nn.Conv3d(4, 6, 3, stride=(2, 1, 1), padding=(3, 0, 1), dilation=(2, 1, 1), groups=2)), (1, 4, 37, 5, 4)),
    (layer(nn.Conv1d(2, 3, 2, padding=5)), (1, 2, 19)),
    (layer(nn.ConvTranspose3d(2, 3, 3, stride=2, padding=1, output_padding=1)), (1, 2, 17, 3, 4)),
    (layer(nn.ConvTranspose2d(3, 4, 3, dilation=3, output_padding=2)), (2, 3, 7, 6)),
    (layer(nn.ConvTranspose1d(3, 4, 3, dilation=3, output_padding=2)), (2, 3, 17)),
]
POOLS = [
    (layer(nn.MaxPool2d(3, 2, 1)), (2, 3, 15, 13)),
    (layer(nn.MaxPool2d(2, dilation=2, ceil_mode=True)), (1, 2, 256, 256)),
    (layer(nn.MaxPool2d(2)), (1, 1, 300, 300)),
    (after_a_layer(lambda _, x: F.max_pool2d(last(x), 2)), (2, 3, 20, 18)),
]
BATCH_NORMS = [
    (layer(norm(nn.BatchNorm2d, 5)), (3, 5, 7, 9)),
    (layer(norm(nn.BatchNorm1d, 19)), (33, 19)),
    (layer(norm(nn.BatchNorm3d, 2, affine=False)), (3, 2, 3, 5, 7)),
    (after_a_layer(lambda self, x: self.n(last(x)), n=norm(nn.BatchNorm2d, 9)), (3, 9, 5, 5)),
]
LARGE_NORM = after_a_layer(lambda self, x: self.n(last(x) + 9), n=norm(nn.BatchNorm2d, 1037)), (3, 1037, 19, 19)
ACTIVATIONS = [
    (after_a_layer(lambda _, x: F.relu(x) * 2), (3, 7)),
    (after_a_layer(lambda _, x: x.relu_() * 2), (17,)),
    (after_a_layer(lambda _, x: F.relu(last(x)) * 2), (3, 5, 7, 9)),
    (after_a_layer(lambda _, x: F.relu(x.log()) * 2), (64,)),
    (after_a_layer(lambda _, x: F.relu(x / 0) * 2), (64,)),
    (after_a_layer(lambda _, x: F.leaky_relu(x.log()) * 2), (5, 29)),
    (after_a_layer(lambda _, x: F.leaky_relu_(x, 0.3) * 2), (5, 29)),
    (after_a_layer(lambda _, x: F.relu6(x * 5) * 2), (5, 29)),
    (after_a_layer(lambda _, x: F.relu6(x.log() * 9, inplace=True) * 2), (4, 64)),
    (after_a_layer(lambda _, x: F.hardtanh(x, -0.5, 0.25) * 2), (5, 29)),
]
DROPOUTS = [(layer(nn.Dropout(0.3)), (5, 13)), (after_a_layer(lambda _, x: F.dropout(last(x).log())), (2, 3, 5, 7))]
NAMES = {
    "convolution_forward": {"slices-4", "slices-16", "slabs-4", "slabs-16", "im2col", "matmul"},
    "convolution_input_gradient": {"slices-4", "slabs-16", "im2col", "matmul", "as-forward", "shape-only"},
    "convolution_weight_gradient": {"slices-4", "slabs-16", "im2col", "matmul"},
    "activation_from_either_side": {"from-input", "from-output", "from-output-in-place"},
    "activation_bits": {"from-bits", "from-bits-in-place"},
}
EXAMPLES = {
    "convolution_forward": CONVOLUTIONS,
    "convolution_input_gradient": CONVOLUTIONS,
    "convolution_weight_gradient": CONVOLUTIONS,
    "batch_norm_from_statistics": BATCH_NORMS,
    "batch_norm_from_output": BATCH_NORMS,
    "compiled_batch_norm": [*BATCH_NORMS, LARGE_NORM],
    "compiled_batch_norm_backward": [*BATCH_NORMS, LARGE_NORM, (layer(norm(nn.BatchNorm2d, 5).eval()), (3, 5, 7, 9))],
    "layer_norm_from_output": [
        (layer(norm(nn.LayerNorm, 19)), (3, 5, 19)),
        (layer(norm(nn.LayerNorm, (3, 7), bias=False)), (5, 3, 7)),
        (after_a_layer(lambda _, x: F.layer_norm(x.t(), (9,))), (9, 11)),
    ],
    "activation_from_either_side": ACTIVATIONS,
    "activation_bits": ACTIVATIONS,
    "pooling_without_input": [
        *POOLS,
        (layer(nn.AvgPool2d(3, 2, 1)), (2, 3, 9, 8)),
        (layer(nn.AdaptiveAvgPool2d(3)), (2, 3, 10, 8)),
        (layer(nn.AdaptiveMaxPool2d(3)), (2, 3, 10, 8)),
        (layer(nn.ReflectionPad2d(2)), (2, 3, 10, 8)),
        (layer(nn.ReplicationPad1d(2)), (2, 3, 10)),
    ],
    "compact_pool_indices": [*POOLS, (layer(nn.MaxPool3d(2)), (2, 2, 6, 8, 10))],
    "mask_bits": [*DROPOUTS, (after_a_layer(lambda _, x: torch.where(x > 0, x, x * x)), (5, 13))],
    "dropout_from_bits": DROPOUTS,
    "compiled_draw": [*DROPOUTS, (after_a_layer(lambda _, x: F.dropout(last(x), 0.1) + F.dropout(x)), (3, 5, 47, 49))],
    "pointwise_in_place": [
        (after_a_layer(lambda _, x: F.gelu(x).tanh() - x.sigmoid() * F.silu(x) / (x * x + 1)), (7, 37)),
        (after_a_layer(lambda _, x: torch.where(x > 0, x.exp(), F.leaky_relu(x)).masked_fill(x < -1, 2)), (7, 37)),
        (after_a_layer(lambda _, x: F.relu6(x + x.t()) + x.sum(0) + F.hardswish(x).view(9, 1, 9)), (9, 9)),
    ],
}


@pytest.mark.parametrize("function", [lambda x: F.leaky_relu(x, -0.5), lambda x: F.hardtanh(x, -0.3, 0.3)])
def test_an_output_that_hides_the_piece_is_not_used(function):
    captured, _ = capture(after_a_layer(lambda _, x: function(x) * 2), torch.randn(64))
    assert {variant.family for node in captured.rewritten({}).nodes for variant in node.variants} <= {
        "",
        "in-place",
        "boundary",
    }


def with_strided_scale(self, x):
    return F.batch_norm(x, None, None, *self.both.unbind(1), training=True)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (after_a_layer(with_strided_scale, both=nn.Parameter(torch.linspace(0.5, 1.5, 10).view(5, 2))), (7, 5, 9)),
        (after_a_layer(lambda _, x: F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), (3, 2))), (2, 17, 19, 1)),
        (after_a_layer(lambda _, x: F.relu(torch.complex(x, x * x).conj().imag) * 2), (5, 29)),
        (after_a_layer(lambda _, x: F.dropout((x * 1j).exp().conj().mul(2j).imag)), (5, 29)),
    ],
    ids=["strided scale", "one channel last", "negated view", "complex"],
)
def test_variants_on_odd_tensors(model, shape):
    assert checked_variants(model, shape, torch.float32, "cpu")


@pytest.mark.parametrize(
    "search", [lambda x: x.amax(1), torch.max, torch.median, lambda x: x.norm(torch.inf, 1)], ids=range(4)
)
@pytest.mark.parametrize("exact", [False, True])
def test_an_input_that_backward_searches_for_the_result_is_kept(search, exact):
    """Another algorithm would give it other bits, among which the result is not."""
    model = Lambda(lambda self, x: search(self.net(x)).sin(), net=nn.Conv2d(4, 4, 3))
    problem = cm.extract(model, torch.randn(4, 4, 8, 8), exact=exact)
    assert next(op.once for op in problem.ops if op.name == "convolution_1") == (not exact)


def test_every_provider_has_examples():
    assert EXAMPLES.keys() == PROVIDERS.keys()


def run(variant, inputs, values):
    given = [values[value].clone() for value in variant.inputs if value.layout]
    made = standalone(variant)(inputs, given)
    if variant.overwrites:
        assert made[0].data_ptr() == given[[v for v in variant.inputs if v.layout].index(variant.overwrites)].data_ptr()
    return dict(zip((value for value in variant.outputs if value.layout), made, strict=True))


def check(got, want, exact):
    assert (got.shape, got.stride(), got.dtype) == (want.shape, want.stride(), want.dtype)
    allowed = 0 if exact else TOLERANCE[want.dtype.to_real()] * float(want.nan_to_num(0, 0, 0).abs().max())
    torch.testing.assert_close(got, want, rtol=0, atol=allowed, equal_nan=True)


@cache
def checked_variants(model, shape, dtype, device):
    """Runs every variant of a step, holds it against the first, and returns the names and families of those held."""
    captured, inputs = capture(copy.deepcopy(model).to(device, dtype), torch.randn(shape, device=device).to(dtype))
    graph, values, compared = captured.rewritten({}), {}, set()
    with torch.no_grad():
        for node in graph.nodes:
            if node is graph.boundary:
                for value in filter(None, graph.tangents):
                    size, stride = value.layout.size, value.layout.stride
                    values[value] = torch.empty_strided(size, stride, dtype=dtype, device=device).normal_()
                continue
            for variant in node.variants:
                torch.manual_seed(len(node.name))
                for value, tensor in run(variant, inputs, values).items():
                    if value in values:
                        check(tensor, values[value], variant.exact)
                        compared |= {variant.family, variant.name}
                    else:
                        assert variant is node.variants[0]
                        values[value] = tensor
    return compared


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("provider", PROVIDERS)
def test_variants_compute_what_eager_computes(provider, dtype, device):
    family, names = PROVIDERS[provider].family, set()
    offered = family != "compiled" or (dtype, device) == (torch.float32, "cpu")
    offered &= provider != "dropout_from_bits" or device == "cpu"
    # On CUDA, the statistics of half-precision weights are single.
    offered &= (provider, dtype, device) != ("batch_norm_from_statistics", torch.bfloat16, "cuda")
    signs = {"dropout_from_bits": {"from-bits"}, "compiled_draw": {"compiled-draw"}}.get(
        provider, {family, "from-input"}
    )
    for model, shape in EXAMPLES[provider]:
        compared = checked_variants(model, shape, dtype, device)
        assert bool(compared & signs) == offered, f"{provider} on {model}"
        names |= compared
    assert names >= NAMES.get(provider, set())


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
@pytest.mark.parametrize("words_before", [0, 1, 2, 623, 624])
def test_compiled_draws_follow_the_generators_stream(dtype, words_before):
    """`rand` in float64 makes a number of two words as the draw does."""
    ours, theirs = (torch.Generator().manual_seed(words_before) for _ in range(2))
    for generator in (ours, theirs):
        torch.rand(words_before, generator=generator)
    for count, chance in ((0, 0.5), (1, 0.5), (311, 0.0), (312, 1.0), (313, 1e-2), (5000, 0.9)):
        draws.bernoulli(got := torch.empty(count, dtype=dtype), chance, ours)
        assert torch.equal(got, (torch.rand(count, dtype=torch.float64, generator=theirs) < chance).to(dtype))
        assert torch.equal(ours.get_state(), theirs.get_state())


def test_compiled_kernels_leave_storages_resizable():
    x, bias = torch.randn(4, 3, 5), torch.randn(3)
    norm_kernels.backward_from_output(x, x, None, bias, torch.ones(3), torch.empty_like(x))
    assert x.untyped_storage().resizable() and bias.untyped_storage().resizable()


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_compiled_norm_in_parts_with_strided_vectors(thread_count, memory_format, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(thread_count)
    x, grad = (torch.randn(7, 37, 83, 79).contiguous(memory_format=memory_format) + 3 for _ in range(2))
    weight, bias, running_mean, running_var = (torch.rand(37, 4) + 0.5).unbind(1)
    wide = [tensor.double().requires_grad_() for tensor in (x, weight, bias)]
    running = running_mean.double(), running_var.double()
    want = F.batch_norm(wide[0], *running, *wide[1:], training=True)
    want.backward(grad.double())

    out, of_x = torch.empty_like(x), torch.empty_like(x)
    statistics = norm_kernels.forward(x, weight, bias, running_mean, running_var, 0.1, 1e-5, out)
    of_parameters = norm_kernels.backward(grad, x, weight, *statistics, None, of_x)
    got = out, running_mean, running_var, of_x, *of_parameters
    for ours, theirs in zip(got, (want, *running, *(tensor.grad for tensor in wide)), strict=True):
        assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()
    assert torch.get_num_threads() == thread_count


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_on_a_kernel_thread_reaches_the_caller(error):
    def fail():
        raise error

    with pytest.raises(error):
        threads.run_all([lambda: None, fail])
