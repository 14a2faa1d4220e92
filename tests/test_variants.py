"""Each variant against the op that it replaces, on the values of a real step."""

import pytest
import torch
import torch.nn.functional as F
from models import Lambda
from torch import nn

from checkmate_py._capture import Capture
from checkmate_py._execute.codegen import standalone
from checkmate_py._planner import Case
from checkmate_py._variants import PROVIDERS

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
        nn.init.normal_(parameter)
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
]
POOLS = [
    (layer(nn.MaxPool2d(3, 2, 1)), (2, 3, 15, 13)),
    (layer(nn.MaxPool2d(2, dilation=2, ceil_mode=True)), (1, 2, 256, 256)),
    (layer(nn.MaxPool2d(2)), (1, 1, 300, 300)),
    (after_a_layer(lambda _, x: F.max_pool2d(last(x), 2)), (2, 3, 20, 18)),
]
EXAMPLES = {
    "convolution_forward": CONVOLUTIONS,
    "convolution_input_gradient": CONVOLUTIONS,
    "convolution_weight_gradient": CONVOLUTIONS,
    "batch_norm_from_statistics": [
        (layer(norm(nn.BatchNorm2d, 5)), (3, 5, 7, 9)),
        (layer(norm(nn.BatchNorm1d, 19)), (33, 19)),
        (layer(norm(nn.BatchNorm3d, 2, affine=False)), (3, 2, 3, 5, 7)),
        (after_a_layer(lambda self, x: self.n(last(x)), n=norm(nn.BatchNorm2d, 9)), (3, 9, 5, 5)),
    ],
    "pooling_without_input": [
        *POOLS,
        (layer(nn.AvgPool2d(3, 2, 1)), (2, 3, 9, 8)),
        (layer(nn.AdaptiveAvgPool2d(3)), (2, 3, 10, 8)),
        (layer(nn.AdaptiveMaxPool2d(3)), (2, 3, 10, 8)),
    ],
    "compact_pool_indices": [*POOLS, (layer(nn.MaxPool3d(2)), (2, 2, 6, 8, 10))],
    "relu_sign_bits": [
        (after_a_layer(lambda _, x: F.relu(x) * 2), (3, 7)),
        (after_a_layer(lambda _, x: x.relu_() * 2), (17,)),
        (after_a_layer(lambda _, x: F.relu(last(x)) * 2), (3, 5, 7, 9)),
        (after_a_layer(lambda _, x: F.relu(x.log()) * 2), (64,)),
    ],
    "dropout_bits": [(layer(nn.Dropout(0.3)), (5, 13)), (after_a_layer(lambda _, x: F.dropout(last(x))), (2, 3, 5, 7))],
    "pointwise_in_place": [
        (after_a_layer(lambda _, x: F.gelu(x).tanh() - x.sigmoid() * F.silu(x) / (x * x + 1)), (7, 37)),
        (after_a_layer(lambda _, x: torch.where(x > 0, x.exp(), F.leaky_relu(x)).masked_fill(x < -1, 2)), (7, 37)),
        (after_a_layer(lambda _, x: F.relu6(x + x.t()) + x.sum(0) + F.hardswish(x).view(9, 1, 9)), (9, 9)),
    ],
}


def test_every_provider_has_examples():
    assert EXAMPLES.keys() == PROVIDERS.keys()


class Stop(Exception):
    pass


def captured(model, x):
    def stop(trace, arguments, _):
        raise Stop(Case.of("", trace, arguments, ((x,), {}), exact=False).graph, [*arguments, *trace.constants])

    with pytest.raises(Stop) as stopped:
        Capture(model.forward, "")(stop, (x,), {})
    return stopped.value.args


def run(call, inputs, values):
    given = [values[value].clone() for value in call.inputs if value.layout]
    made = standalone(call)(inputs, given)
    if call.overwrites:
        assert made[0].data_ptr() == given[[v for v in call.inputs if v.layout].index(call.overwrites)].data_ptr()
    return dict(zip((value for value in call.outputs if value.layout), made, strict=True))


def check(got, want, exact):
    assert (got.shape, got.stride(), got.dtype) == (want.shape, want.stride(), want.dtype)
    allowed = 0 if exact else TOLERANCE[want.dtype] * float(want.abs().max())
    torch.testing.assert_close(got, want, rtol=0, atol=allowed, equal_nan=True)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("provider", PROVIDERS)
def test_variants_compute_what_eager_computes(provider, dtype, device):
    family = PROVIDERS[provider].family
    for model, shape in EXAMPLES[provider]:
        graph, inputs = captured(model.to(device, dtype), torch.randn(shape, device=device).to(dtype))
        values, compared = {}, set()
        with torch.no_grad():
            for node in graph.nodes:
                first = node.calls[0]
                if node is graph.boundary:
                    for value in filter(None, graph.tangents):
                        layout = value.layout
                        values[value] = torch.empty_strided(
                            layout.size, layout.stride, dtype=dtype, device=device
                        ).normal_()
                    continue
                for call in node.calls:
                    for value, tensor in run(call, inputs, values).items():
                        if value in values:
                            check(tensor, values[value], call.exact)
                            compared.add(call.family)
                        else:
                            assert call is first
                            values[value] = tensor
        assert family in compared, f"{provider} offered nothing for {model}"
