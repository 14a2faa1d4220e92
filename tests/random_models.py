"""A small model, its batches and its options, all drawn from one seed.

Each layer takes a tensor of [batch, 4, height, width] and the batch's mask, and returns a tensor with four channels.
"""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from models import Lambda
from torch import nn

CHANNELS, CLASSES = 4, 24


def plain(function):
    return Lambda(lambda _, x, mask: function(x))


def wrapped(module, before=lambda x: x, after=lambda y, x: y):
    return Lambda(lambda self, x, mask: after(self.inner(before(x)), x), inner=module)


def flat(x):
    return x.flatten(2)


def unflat(y, x):
    return y.reshape(x.shape)


def deep(x):
    return x.unsqueeze(2)


def shallow(y, x):
    return y.squeeze(2)


class Chain(nn.ModuleList):
    def forward(self, x, mask):
        for layer in self:
            x = layer(x, mask)
        return x


def write_slice(x):
    y = x * 1.5
    y[:, 1:3].mul_(0.3).add_(x[:, :2])
    return y


def write_through_a_view(x):
    y = x + 1
    y.transpose(1, 3)[..., 0] = x[:, 2].transpose(1, 2).sin()
    return y


def write_after_a_read(x):
    y = x * 2
    z = y + 1
    y -= 0.3 * z.tanh()
    return y + z


def write_where_masked(_, x, mask):
    y = x * 2
    y.movedim(1, -1)[mask[: x.shape[0], : x.shape[2], : x.shape[3]]] = torch.ones(CHANNELS, dtype=x.dtype)
    return y


def scatter_where_masked(_, x, mask):
    return x.masked_scatter(mask[: x.shape[0], None, : x.shape[2], : x.shape[3]], x.sin())


def pool_as_one_volume(x):
    """Eager's kernel takes only a contiguous input and gradient here."""
    y = F.max_pool3d(x.contiguous(), (1, 2, 2), 1)
    return y.flatten().view(y.shape)


def follow_the_mean(self, x, mask):
    y = x - self.mean[:, None, None]
    self.mean.mul_(0.9).add_(x.detach().mean((0, 2, 3)), alpha=0.1)
    return y


VIEWS = [
    lambda x: x.transpose(2, 3),
    lambda x: x[:, :, 1:],
    lambda x: x[1:],
    lambda x: F.pad(x, (3, 4))[..., ::2],
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    lambda x: x[:, 1:2].expand(-1, CHANNELS, -1, -1),
    lambda x: torch.cat([x, x.flip(1)], 1)[:, 3:7],
    lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
    lambda x: x + x[:, 0, None] * x[:, :, :1],
    lambda x: x.flatten(1).roll(3, 1).view(x.shape),
    lambda x: x.unfold(3, 2, 1).sum(-1),
    lambda x: x + x.diagonal(0, 2, 3).mean(-1)[..., None, None],
    lambda x: torch.stack(x.unbind(1), -1).movedim(-1, 1),
    lambda x: (x * 2).contiguous().as_strided(x[:, :, 1:].shape, x.contiguous().stride(), 3),
    lambda x: x[:, torch.arange(CHANNELS) // 2] + x.index_select(1, torch.arange(CHANNELS).flip(0)),
]
WRITES = [
    write_slice,
    write_through_a_view,
    write_after_a_read,
    lambda x: (x * 0.7).sigmoid_(),
    lambda x: (x + 1).div_(3),
]
SMOOTH = [
    F.gelu, F.silu, F.mish, F.softplus, torch.tanh, torch.sin, lambda x: 2 ** x.tanh(), lambda x: x.softmax(1),
    lambda x: x.log_softmax(-1), lambda x: 0.3 - x / 1.7, lambda x: torch.lerp(x, x.cos(), 0.3),
    lambda x: torch.addcmul(x, x.tanh(), x, value=0.3), lambda x: F.glu(x.repeat(1, 2, 1, 1), 1),
    lambda x: x * (x.square().mean(1, keepdim=True) + 1).rsqrt(), lambda x: x.cumsum(2) / 3,
    lambda x: (x @ x.mT / 8).softmax(-1) @ x, lambda x: F.scaled_dot_product_attention(x, x.tanh(), x),
]  # fmt: skip
KINKED = [
    F.relu, F.relu6, F.leaky_relu, F.hardswish, F.elu, torch.abs, lambda x: (x + 0.1).relu_(),
    lambda x: F.leaky_relu_(x * 2, 0.3), lambda x: F.hardtanh(x * 2, -0.5, 1.0, inplace=True),
    lambda x: x.clamp(-0.3, 0.7), lambda x: torch.where(x > 0.2, x, x.sin()), lambda x: x - x.amax(1, keepdim=True) / 2,
    lambda x: x / (x.max().square() + 1), lambda x: x + x.sort(-1).values, lambda x: x * x.topk(2, 1).values[:, 1:],
    lambda x: F.max_pool2d(x, 3, 1, 1), lambda x: F.max_pool2d(F.pad(x, (2, 2, 2, 2)), 2, ceil_mode=True),
    lambda x: F.adaptive_max_pool2d(x, (7, 8)), pool_as_one_volume,
    lambda x: F.max_pool3d(deep(x), (1, 2, 2), 1).squeeze(2),
]  # fmt: skip
RESIZES = [
    lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    lambda x: F.adaptive_avg_pool2d(x, (7, 9)),
    lambda x: x * F.adaptive_avg_pool2d(x, 1).sigmoid(),
    lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    lambda x: F.interpolate(x, size=(9, 8)),
    lambda x: F.pad(x, (1, 0, 0, 1), "reflect"),
    lambda x: F.pad(x, (0, 2, 1, 0), "replicate"),
]
DRAWS = [
    lambda x: F.dropout(x, 0.3),
    lambda x: F.dropout(x * 2, 0.1, inplace=True),
    lambda x: F.dropout2d(x, 0.2),
    lambda x: F.alpha_dropout(x, 0.2, training=True),
    lambda x: x + 0.1 * torch.randn_like(x),
    lambda x: x * (torch.rand(x.shape[0], 1, 1, 1) < 0.8),
]


class Maker:
    """`smooth` leaves out the layers whose gradient can jump. `dtypes` are those that a layer may change to."""

    def __init__(self, rng, smooth, dtypes):
        self.rng, self.smooth, self.dtypes = rng, smooth, dtypes
        self.shared = []

    def chain(self, count, nested=False):
        kinds = [self.convolution, self.norm, self.activation, self.view] * 2
        kinds += [self.write, self.draw, self.draw, self.resize, self.linear, self.again, self.cast, self.masked]
        return Chain(self.rng.choice(kinds if nested else [*kinds, self.branch])() for _ in range(count))

    def pick(self, *choices):
        return self.rng.choice(choices)

    def convolution(self):
        size, dilation = self.pick(1, 2, 3, 3), self.pick(1, 1, 2)
        options = {"groups": self.pick(1, 1, 2, 4), "bias": self.pick(True, False), "dilation": dilation}
        sizes, padding = (CHANNELS, CHANNELS, size), dilation * (size // 2)
        dense = torch.Tensor.contiguous if size == 1 else lambda x: x  # eager can corrupt its heap otherwise
        layer = self.pick(
            lambda: wrapped(nn.Conv2d(*sizes, padding=padding, **options)),
            lambda: wrapped(nn.Conv2d(*sizes, stride=(1, 2), padding=(padding, 4), **options), dense),
            lambda: wrapped(nn.ConvTranspose2d(*sizes, output_padding=dilation - 1, **options)),
            lambda: wrapped(nn.ConvTranspose2d(*sizes, stride=(2, 1), output_padding=(1, 0), **options), dense),
            lambda: wrapped(nn.Conv1d(*sizes, padding="same", **options), flat, unflat),
            lambda: wrapped(nn.Conv3d(*sizes[:2], (1, size, size), padding=(0, 1, 1), **options), deep, shallow),
        )()
        self.shared.append(layer)
        return Chain([layer, wrapped(self.batch_norm(nn.BatchNorm2d))]) if self.rng.random() < 0.3 else layer

    def batch_norm(self, kind):
        return kind(CHANNELS, affine=self.rng.random() < 0.8).train(self.rng.random() < 0.6)

    def norm(self):
        layer = self.pick(
            lambda: wrapped(self.batch_norm(nn.BatchNorm2d)),
            lambda: wrapped(self.batch_norm(nn.BatchNorm1d), flat, unflat),
            lambda: wrapped(self.batch_norm(nn.BatchNorm3d), deep, shallow),
            lambda: wrapped(nn.GroupNorm(2, CHANNELS), torch.Tensor.contiguous),
            lambda: wrapped(nn.InstanceNorm2d(CHANNELS, affine=True, track_running_stats=True)),
            lambda: self.along_channels(nn.LayerNorm(CHANNELS, bias=self.pick(True, False))),
            lambda: self.along_channels(nn.RMSNorm(CHANNELS, 1e-3)),
            lambda: Lambda(follow_the_mean, mean=nn.Buffer(torch.zeros(CHANNELS))),
        )()
        self.shared.append(layer)
        return layer

    def along_channels(self, module):
        return wrapped(module, lambda x: x.movedim(1, -1), lambda y, x: y.movedim(-1, 1))

    def linear(self):
        self.shared.append(self.along_channels(nn.Linear(CHANNELS, CHANNELS, bias=self.pick(True, False))))
        return self.shared[-1]

    def again(self):
        return self.pick(*self.shared) if self.shared else self.linear()

    def activation(self):
        return plain(self.pick(*SMOOTH, *([] if self.smooth else KINKED)))

    def view(self):
        return plain(self.pick(*VIEWS))

    def write(self):
        return plain(self.pick(*WRITES))

    def draw(self):
        return plain(self.pick(*DRAWS))

    def resize(self):
        return plain(self.pick(*RESIZES))

    def masked(self):
        function = self.pick(write_where_masked, scatter_where_masked)
        return Chain([plain(lambda x: x[:, :, :16, :16]), Lambda(function)])

    def cast(self):
        dtype, function = self.pick(*self.dtypes), self.pick(*SMOOTH[:7])
        if dtype.is_complex:
            return plain(lambda x: ((1j * x.to(dtype)).exp().conj() * (0.5 - 2j)).imag.to(x.dtype))
        return plain(lambda x: (x + function(x.to(dtype)) * 0.3).to(x.dtype))

    def branch(self):
        def forward(self, x, mask):
            return x + self.inner(x, mask).mean((0, 2), keepdim=True).mean(3, keepdim=True) * x

        return Lambda(forward, inner=self.chain(2, nested=True))

    def head(self):
        def regress(self, x, mask):
            return (self.last(x.movedim(1, -1)) - 0.3).square().mean()

        def classify(self, x, mask):
            logits = shift(touch(self.last(x.flatten(2).mT)))
            labels = torch.arange(logits.shape[0] * logits.shape[1]) % CLASSES
            return F.cross_entropy(logits.flatten(0, 1), labels, **options)

        touch = self.pick(lambda z: z, lambda z: (z / 3).tanh() * 3, BendGradient.apply)
        shift = self.pick(lambda z: z, lambda z: z[:, :-1])
        options = self.pick({}, {"ignore_index": 3}, {"label_smoothing": 0.1})
        if self.rng.random() < 0.25:
            return Lambda(classify, last=nn.Linear(CHANNELS, CLASSES))
        return Lambda(regress, last=nn.Linear(CHANNELS, 2))


class BendGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return (grad * 1000).tanh() / 1000


INPUT_LAYOUTS = [
    lambda x: x,
    lambda x: x,
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x.mT.contiguous().mT,
    lambda x: torch.cat([x[:1], x])[1:],
    lambda x: torch.stack([x, x], -1)[..., 1],
]


@dataclass
class Case:
    model: nn.Module
    batches: list
    budget: str
    options: dict
    autocast: bool

    @property
    def ulp(self):
        """Unless the case is exact, no layer changes to a coarser dtype than the model's."""
        return torch.finfo(torch.bfloat16 if self.autocast else self.batches[0][0].dtype).eps

    @property
    def is_exact(self):
        return self.options["exact"] or self.options["capture"] == "live"


def make_case(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    options = {"capture": "live" if rng.random() < 0.25 else "auto", "exact": rng.random() < 0.4}
    exact = options["exact"] or options["capture"] == "live"
    if options["capture"] == "auto" and rng.random() < 0.1:
        options["arena"] = True
    if exact:
        dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16])
        others = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64]
    else:
        dtype = rng.choice([torch.float32] * 3 + [torch.float64] * 5 + [torch.bfloat16])
        others = [torch.float64, torch.complex128, dtype]
    maker = Maker(rng, smooth=not exact and dtype != torch.float64, dtypes=others)
    model = Chain([maker.pick(maker.convolution, maker.linear)(), *maker.chain(rng.randint(2, 5)), maker.head()])
    with torch.no_grad():
        for tensor in (*model.parameters(), *(b for b in model.buffers() if b.is_floating_point())):
            tensor.add_(0.2 * torch.rand_like(tensor))
    if rng.random() < 0.2:
        next(model.parameters()).requires_grad_(False)

    lay_out, needs_gradient = rng.choice(INPUT_LAYOUTS), rng.random() < 0.3
    shapes = [(rng.choice([4, 6]), CHANNELS, rng.choice([9, 12]), rng.choice([10, 12]))]
    if rng.random() < 0.17:
        shapes.append((rng.choice([3, 5, 7]), CHANNELS, rng.choice([8, 11]), rng.choice([7, 10])))
    batches = [
        (lay_out(torch.randn(shape).to(dtype)).requires_grad_(needs_gradient), torch.rand(8, 16, 16) < share)
        for shape in shapes
        for share in (0.05, 1)
    ]
    autocast = dtype == torch.float32 and rng.random() < 0.2
    return Case(model.to(dtype), batches, rng.choice(["min", "min", "85%", "200%"]), options, autocast)
