"""`verify` passes rounding, and finds faults of the sizes that docs/getting-started.md gives."""

import contextlib
import copy
from functools import cache

import pytest
import torch
from checks import optimized
from models import Lambda, Residual
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import checkmate_py as cm
from checkmate_py._frontend.planned import planned_forwards
from checkmate_py._graph import runtime
from checkmate_py._measure.agreement import Reference
from checkmate_py._measure.distance import UNLIKE, distance
from checkmate_py._measure.steering import Recording, Steering, Trail
from checkmate_py._measure.trainee import Trainee

SIZES = {"float32": 3e-4, "bfloat16": 0.05, "autocast": 0.05}


def residual_net():
    def unit():
        return nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout(0.1)

    blocks = (Residual(*unit(), *unit()) for _ in range(3))
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.MaxPool2d(2), *blocks, nn.Conv2d(8, 4, 1))


def transformer():
    def forward(self, tokens):
        mask = torch.full((32, 32), -1e9).triu(1).to(self.head.weight.dtype)
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = layer(hidden, mask)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1).float(), tokens.roll(1, 1).flatten())

    layers = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(2))
    return Lambda(forward, embed=nn.Embedding(128, 16), layers=layers, head=nn.Linear(16, 128))


class Case:
    """A model that is planned once, with inexact variants, and into whose planned steps alone a fault can be put."""

    def __init__(self, kind, precision):
        torch.manual_seed(0)
        self.kind, self.size, self.autocast = kind, SIZES[precision], precision == "autocast"
        self.dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        net = residual_net() if kind == "residual" else transformer()
        self.model = optimized(net.to(self.dtype), capture="trace", without=["intermediate"])
        self.large = "2.0.weight" if kind == "residual" else "layers.0.linear1.weight"
        self.small = "2.5.bias" if kind == "residual" else "layers.0.norm1.bias"
        self.redraws, replay = False, runtime.replay

        def draw(state, device, function, *args, **kwargs):
            return function(*args, **kwargs) if self.redraws else replay(state, device, function, *args, **kwargs)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runtime, "replay", draw)
            self.verify()

    @property
    def is_planned(self):
        return not planned_forwards(self.model)[0].is_bypassed

    def verify(self, seed=0):
        torch.manual_seed(seed)
        batch = torch.randn(8, 3, 16, 16).to(self.dtype) if self.kind == "residual" else torch.randint(128, (8, 32))
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            return cm.verify(self.model, batch)


planned_once = cache(Case)


@pytest.fixture(params=[(kind, precision) for kind in ("residual", "transformer") for precision in SIZES], ids="-".join)
def case(request):
    return planned_once(*request.param)


class WrongKernel(TorchDispatchMode):
    def __init__(self, case, names, spoil):
        super().__init__()
        self.case, self.names, self.spoil = case, names, spoil

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ in self.names and self.case.is_planned:
            self.spoil(result)
        return result


def hooked(case, name, spoil):
    return case.model.get_parameter(name).register_hook(lambda g: spoil(g) if case.is_planned else g)


def scaled_gradient(case):
    return hooked(case, case.large, lambda g: g * (1 + case.size))


def scaled_small_gradient(case):
    return hooked(case, case.small, lambda g: g * (1 + 2 * case.size))


def zero_gradient(case):
    return hooked(case, case.small, torch.zeros_like)


def one_wrong_element(case):
    def spoil(g):
        g = g.clone()
        g[(0,) * g.ndim] += 5 * case.size * g.abs().max()
        return g

    return hooked(case, case.large, spoil)


def wrong_output(case):
    return case.model.register_forward_hook(
        lambda _, args, output: output + output.detach() * case.size * case.is_planned
    )


def wrong_forward_kernel(case):
    names = ("max_pool2d_with_indices", "embedding")
    return WrongKernel(case, names, lambda made: (made[0] if isinstance(made, tuple) else made).mul_(1 + case.size))


def wrong_backward_kernel(case):
    names = ("max_pool2d_with_indices_backward", "_softmax_backward_data")
    return WrongKernel(case, names, lambda made: made.mul_(1 + case.size))


@contextlib.contextmanager
def mask_drawn_again(case):
    assert "replay(" in cm.generated_code(case.model)
    case.redraws = True
    try:
        yield
    finally:
        case.redraws = False


def test_rounding_is_no_fault(case):
    assert all(case.verify(seed).drift <= 1 for seed in range(3))


@pytest.mark.parametrize(
    "fault",
    [
        scaled_gradient, scaled_small_gradient, zero_gradient, one_wrong_element, wrong_output, wrong_forward_kernel,
        wrong_backward_kernel, mask_drawn_again,
    ],
)  # fmt: skip
def test_a_fault_is_found(case, fault):
    with fault(case):
        verdict = case.verify()
    assert verdict.drift > 1
    if fault in (scaled_small_gradient, zero_gradient):
        assert verdict.worst == f"gradient of {case.small}"


@pytest.mark.parametrize("precision", SIZES)
def test_statistics_that_are_updated_twice_are_a_fault(precision):
    case = planned_once("residual", precision)
    mean = case.model[2][1].running_mean

    def again(*_):
        mean.data.mul_(1.9 if case.is_planned else 1)  # it starts from zero, with a momentum of 0.1

    with case.model.register_forward_hook(again):
        verdict = case.verify()
    assert not verdict and verdict.worst == "buffer 2.1.running_mean"


def test_a_missing_gradient_is_a_fault():
    weight = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return self.net(x) * (self.weight if self.setting else self.weight.detach())

    assert drift_of(forward, True, False, torch.randn(4, 16), net=nn.Linear(16, 16), weight=weight)[1] > 1


def test_the_rounding_of_folded_norms_is_no_fault():
    net = residual_net()
    for _ in range(20):
        net(torch.randn(8, 3, 16, 16))
    model = optimized(net.eval().bfloat16(), "100%")
    assert 0 < cm.verify(model, torch.randn(8, 3, 16, 16).bfloat16()).drift <= 1
    assert "fold" in cm.schedules(model)[0].rewrites


def test_a_fault_of_the_first_step_alone_is_found():
    case, spoilt = planned_once("residual", "bfloat16"), iter([2])
    with hooked(case, case.small, lambda g: g * next(spoilt, 1)):
        assert case.verify().drift > 1


def drift_of(forward, first, second, x, **members):
    """Of two eager models, which differ in their attribute `setting`."""
    eager = Lambda(forward, setting=first, **members)
    other = Trainee(copy.deepcopy(eager), (x,), {})
    other.model.setting = second
    reference, outcome = Reference(Trainee(eager, (x,), {})), other.outcome()
    return reference.drift(outcome)[0], reference.drift(outcome, other)[0]


@pytest.mark.parametrize("decide", [torch.relu, lambda x: x.amax(1), lambda x: x * (x > 0), lambda x: x.topk(2).values])
def test_a_decision_that_rounding_flips_is_no_fault(decide):
    def forward(self, x):
        """In exact arithmetic, the first eight columns are zero and the rest are negative."""
        product = x.flip(1) @ self.weight.flip(0) if self.setting == "backwards" else x @ self.weight
        return decide(product)

    half, weight = torch.rand(64, 16), torch.rand(16, 16)
    weight = torch.cat([weight, torch.cat([-weight[:, :8], -2 * weight[:, 8:]], 1)])
    plain, steered = drift_of(forward, "forwards", "backwards", half.repeat(1, 2), weight=nn.Parameter(weight))
    assert plain > 1 >= steered > 0


def test_a_large_mask_hides_no_fault():
    def forward(self, x):
        return (self.net(x) * self.setting + torch.full((16, 16), -1e9).triu(1)).softmax(1)

    assert drift_of(forward, 1.0, 1.01, torch.randn(16, 16), net=nn.Linear(16, 16))[1] > 1


@pytest.mark.parametrize("fill", [torch.Tensor.bernoulli_, lambda out: torch.ones(out.shape, out=out)])
def test_what_is_left_in_new_memory_is_no_activation(fill):
    class Reusing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            return result.copy_(left) if op is torch.ops.aten.empty.memory_format else result

    left = torch.randn(16, 16)
    with contextlib.closing(Trail()) as trail:
        with Reusing(), Recording(trail):
            fill(torch.empty(16, 16))
        with Steering(trail, 1e-3) as steering:
            near = left * 1.0001
    assert torch.equal(near, left * 1.0001) and steering.largest == 0


@pytest.mark.parametrize("odd", [float("nan"), float("inf")])
def test_what_is_not_finite_must_match_and_hides_nothing(odd):
    want = torch.tensor([odd, 3.0, 4.0])
    assert distance(want.clone(), want).whole == 0
    assert distance(want * 1.5, want) == pytest.approx((0.5, 0.5))
    assert distance(want.nan_to_num(0, 0), want) == distance(want, want.nan_to_num(0, 0)) == UNLIKE
