"""Norms folded while training, and `freeze`."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from checks import QUICK, Dispatched, assert_same, assert_trains_as_eager, capture, memory_of, optimized, peak_of, train
from models import Lambda, Scored, images
from torch import nn

import checkmate_py as cm


def trained(norm):
    """In evaluation mode, with statistics and weights as after some training, one scale of zero among them."""
    with torch.no_grad():
        for name, tensor in norm.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5) if name == "running_var" else tensor.normal_()
        if norm.weight is not None:
            norm.weight[0] = 0
    return norm.eval()


def frozen_norm(channels):
    return pytest.importorskip("torchvision").ops.FrozenBatchNorm2d(channels)


PAIRS = {
    "1d": lambda bias: (nn.Conv1d(4, 6, 3, bias=bias), nn.BatchNorm1d(6), (5, 4, 9)),
    "2d": lambda bias: (nn.Conv2d(4, 6, 3, 2, 1, bias=bias, padding_mode="reflect"), nn.BatchNorm2d(6), (5, 4, 9, 7)),
    "3d": lambda bias: (nn.Conv3d(4, 6, 2, bias=bias), nn.BatchNorm3d(6, affine=False), (2, 4, 5, 4, 3)),
    "grouped": lambda bias: (nn.Conv2d(4, 6, 3, groups=2, bias=bias), nn.BatchNorm2d(6), (5, 4, 9, 7)),
    "transposed": lambda bias: (nn.ConvTranspose2d(4, 6, 3, 2, groups=2, bias=bias), nn.BatchNorm2d(6), (5, 4, 3, 4)),
    "linear": lambda bias: (nn.Linear(4, 6, bias=bias), nn.BatchNorm1d(6), (9, 4)),
    "frozen": lambda bias: (nn.Conv2d(4, 6, 3, bias=bias), frozen_norm(6), (5, 4, 9, 7)),
}


def is_folded(model):
    return all("fold" in schedule.rewrites for schedule in cm.schedules(model))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", PAIRS)
def test_a_folded_norm_trains_as_eager(name, bias, device):
    layer, norm, shape = PAIRS[name](bias)
    model = nn.Sequential(layer, trained(norm), nn.Tanh()).double().to(device)
    batches = [torch.randn(shape, device=device).double() for _ in range(3)]
    ours = assert_trains_as_eager(model, lambda m: train(m, [*batches, batches[0][:2]]), 1e-11)
    assert is_folded(ours)
    assert not any("batch_norm" in op for op, _ in cm.schedules(ours)[0].steps)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.moving(self.layer(x)),
        lambda self, x: self.norm(y := self.layer(x)) + y,
        lambda self, x: (self.norm(y := self.layer(x)), y)[1],
        lambda self, x: self.across(self.linear(x[:, 0, :3, :3])),
    ],
    ids=["training", "another reader", "returned", "another dimension"],
)
def test_what_must_not_fold_does_not(forward):
    parts = {"layer": nn.Conv2d(3, 4, 3), "norm": trained(nn.BatchNorm2d(4)), "moving": nn.BatchNorm2d(4)}
    model = Lambda(forward, **parts, linear=nn.Linear(3, 3), across=trained(nn.BatchNorm1d(3)))
    assert not is_folded(assert_trains_as_eager(model, lambda m: train(m, [images()]), 1e-5))


def backbone(depth=6):
    return nn.Sequential(
        *(
            m
            for at in range(depth)
            for m in (nn.Conv2d(16 if at else 3, 16, 3, padding=1), trained(nn.BatchNorm2d(16)), nn.ReLU(True))
        )
    )


def test_folding_saves_memory_without_recomputation_and_can_be_switched_off():
    model, x = Scored(backbone(12)), images(16, 32)
    ours = optimized(model, "70%", without=["recompute"])
    assert peak_of(ours, x) < 0.7 * peak_of(model, x)
    for options in ({"exact": True}, {"without": ["fold"]}):
        assert "fold" not in cm.plan(model, x, budget="100%", time_limit=QUICK, **options).rewrites


def ops_of(module, *args):
    with Dispatched() as dispatched:
        module(*args)
    return {name for name, _ in dispatched.calls}


ARITHMETIC = {"add", "add_", "sub", "sub_", "rsub", "mul", "mul_", "div", "div_", "reciprocal", "native_batch_norm"}
CONSTANTS = {"channels": (4, 1, 1), "one": (1, 1), "batch": (1, 4, 1, 1), "space": (4, 1, 6), "wide": (1, 1, 4, 1, 1)}


def after_convolution(function):
    constants = {name: nn.Buffer(torch.rand(shape) + 0.5) for name, shape in CONSTANTS.items()}
    parts = {"layer": nn.Conv2d(3, 4, 3), "norm": trained(nn.BatchNorm2d(4))}
    parts["precise"] = nn.Buffer(torch.rand(4, 1, 1).double())
    return Lambda(lambda self, x: function(self, self.layer(x), x), **parts, **constants)


def in_place(self, y, _):
    y.mul_(self.channels)
    y += 2
    return y


@pytest.mark.parametrize(
    ("function", "folds"),
    [
        (lambda s, y, _: (y + 2) * 3 / 4 - 5, True),
        (lambda s, y, _: 1 - s.channels * y, True),
        (lambda s, y, _: torch.div(s.norm(y - s.one), s.batch).add(s.channels.sqrt()), True),
        (lambda s, y, _: y * torch.tensor([1.0, 2, 3, 4]).view(4, 1, 1), True),
        (in_place, True),
        (lambda s, y, _: y * s.space, False),
        (lambda s, y, _: y + s.wide, False),
        (lambda s, y, _: y * s.precise, False),
        (lambda s, y, _: s.channels / y, False),
        (lambda s, y, _: 2 / y, False),
        (lambda s, y, _: y / 0, False),
        (lambda s, y, _: torch.add(y, s.channels, alpha=2), False),
        (lambda s, y, _: y.div(0.1, rounding_mode="floor"), False),
        (lambda s, y, x: y * x[:1, :1, :1, :1], False),
        (lambda s, y, _: y * s.one.add_(1), False),
    ],
)
def test_freeze_folds_constants_that_vary_only_by_channel(function, folds):
    model = after_convolution(function)
    frozen = cm.freeze(model, images(2, 8), time_limit=QUICK, without=["convolution"])
    for _ in range(2):
        x = images(2, 8)
        with torch.no_grad():
            torch.testing.assert_close(frozen(x), model(x), rtol=1e-4, atol=1e-5)
    assert ops_of(frozen, x).isdisjoint(ARITHMETIC) == folds


@pytest.mark.parametrize("name", PAIRS)
def test_freeze_folds_every_kind_of_layer(name, device):
    layer, norm, shape = PAIRS[name](False)
    model, x = nn.Sequential(layer, trained(norm)).double().to(device), torch.randn(shape, device=device).double()
    frozen = cm.freeze(model, x, time_limit=QUICK, without=["convolution"])
    assert_same(frozen(x), model(x).detach(), 1e-12)
    assert ops_of(frozen, x).isdisjoint(ARITHMETIC)


def test_a_frozen_module_stands_on_its_own():
    model, x = nn.Sequential(backbone(2), nn.Dropout()).train(), images()
    before = copy.deepcopy(model)
    frozen, want = cm.freeze(model, x, time_limit=QUICK), before.eval()(x).detach()
    assert all(m.training for m in model.modules()) and all(p.requires_grad for p in model.parameters())
    assert_same(dict(model.state_dict()), dict(before.state_dict()), 0)
    train(model, [x])
    stored = io.BytesIO()
    torch.save(frozen, stored)
    for twin in (frozen.train(), copy.deepcopy(frozen), torch.load(io.BytesIO(stored.getvalue()), weights_only=False)):
        assert_same(twin(x.clone().requires_grad_()), want, 1e-5)
    with torch.inference_mode():
        assert_same(frozen(x[:3].clone()), want[:3], 1e-5)
    assert_same(frozen.double()(x.double()), before.double()(x.double()).detach(), 1e-12)
    assert list(frozen.modules()) == [frozen]


@pytest.mark.parametrize("arena", [False, True])
def test_freeze_orders_branches_for_a_low_peak(arena):
    def forward(self, x):
        wide = [F.gelu(layer(x)) for layer in self.layers]
        return sum(branch.mean(1) for branch in wide)

    model, x = Lambda(forward, layers=nn.ModuleList(nn.Linear(8, 256) for _ in range(6))), torch.randn(512, 8)
    frozen = cm.freeze(model, x, arena=arena, time_limit=QUICK)
    with torch.no_grad():
        assert memory_of(lambda: frozen(x))[0] < memory_of(lambda: model(x))[0] / 5
        assert_same([frozen(x), frozen(x + 1)], [model(x), model(x + 1)], 1e-6)


def test_a_folded_step_leaves_a_size_alone_that_is_added_to():
    def forward(self, x):
        rows = more = x.shape[0]
        more += 1
        return self.net(x) * more / rows

    model = Lambda(forward, net=nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval())).double()
    ours = assert_trains_as_eager(model, lambda m: [m(torch.randn(rows, 4).double()) for rows in (6, 4)], 1e-12, "1GiB")
    assert "fold" in cm.schedules(ours)[0].rewrites


def test_a_norm_whose_statistics_move_later_in_the_step_is_not_folded():
    def forward(self, x):
        y = self.norm(self.net(x))
        return y + F.batch_norm(x, self.norm.running_mean, self.norm.running_var, training=True)

    assert (
        capture(Lambda(forward, net=nn.Linear(4, 4), norm=nn.BatchNorm1d(4).eval()), torch.randn(6, 4))[0].folded
        is None
    )


def test_a_folded_norm_at_a_second_shape_that_tracing_makes_fixed():
    def script(model):
        for shape in ((4, 3, 10, 10), (2, 3, 7, 7)):
            model(torch.randn(shape).double()).square().mean().backward()

    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4).eval(), nn.Upsample(scale_factor=2.5, mode="bilinear")
    assert_trains_as_eager(nn.Sequential(*layers).double(), script, 1e-12, "1GiB")
