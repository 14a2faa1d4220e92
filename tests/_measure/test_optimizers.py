"""An optimizer's predicted memory, beside what the real one takes."""

import copy
import json
import pickle
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from conftest import IS_NULL_GPU
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

from checkmate_py import CheckmateError
from checkmate_py._measure.optimizers import OptimizerCost, OptimizerSpec, read_optimizer
from checkmate_py._torch.device import hardware

pytestmark = pytest.mark.no_values

CPU = torch.device("cpu")
SHAPES = [(300, 200), (300,), (700, 300), (130, 70, 3, 3), (5, 700), ()]


def weights_on(device, shapes=SHAPES, dtype=torch.float32):
    return [nn.Parameter(torch.ones(shape, device=device, dtype=dtype)) for shape in shapes]


def measured(optimizer):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    machine, largest = hardware(weights[0].device), max(weights, key=torch.numel)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    for _ in range(6):
        optimizer.step()
    state = [x for own in optimizer.state.values() for x in own.values() if torch.is_tensor(x)]
    state_bytes = sum(machine.rounding().least(x.nbytes) for x in state if x.device == largest.device)
    step_bytes = machine.peak_bytes(optimizer.step)
    for weight in weights:
        weight.grad = weight.grad if weight is largest else None
    return OptimizerCost(state_bytes, step_bytes, machine.peak_bytes(optimizer.step))


def assert_covers(spec, optimizer):
    """Only a request over 1 MiB can get a larger block, and of those the step of `Noisy` makes one."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if IS_NULL_GPU and weights[0].is_cuda and isinstance(optimizer, optim.Adafactor):
        pytest.skip("the null GPU runs no Triton kernel")
    cost, slack = spec.cost(weights, weights[0].device), hardware(weights[0].device).rounding().slack
    for name, nbytes in vars(measured(optimizer)).items():
        assert nbytes <= getattr(cost, name) <= 1.01 * nbytes + 2048 + slack * isinstance(optimizer, Noisy), name


class Noisy(optim.Optimizer):
    """Another library's: it needs an argument, makes its state at once, draws numbers, and flattens the gradients."""

    def __init__(self, params, copies, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.copies = copies
        for weight in self.param_groups[0]["params"]:
            self.state[weight] = {at: weight.detach().clone() for at in range(copies)}

    @torch.no_grad()
    def step(self):
        weights = [weight for weight in self.param_groups[0]["params"] if weight.grad is not None]
        size = torch.cat([weight.grad.flatten() for weight in weights]).norm()
        for weight in weights:
            weight.add_(torch.rand((), device=weight.device) * size)


NAMES = ["adadelta", "adafactor", "adagrad", "adam", "adamax", "adamw", "asgd", "nadam", "radam", "rmsprop", "rprop"]


@pytest.mark.parametrize("name", [*NAMES, "SGD", "momentum"])
def test_a_name_costs_what_that_optimizer_takes(name, device):
    kinds = {key.lower(): kind for key, kind in vars(optim).items()} | {"momentum": partial(optim.SGD, momentum=0.9)}
    assert_covers(read_optimizer(name), kinds[name.lower()](weights_on(device)))


OWN = {
    "foreach": partial(optim.AdamW, foreach=True),
    "single": partial(optim.AdamW, foreach=False),
    "fused": partial(optim.AdamW, fused=True),
    "amsgrad": partial(optim.Adam, amsgrad=True, weight_decay=0.1, maximize=True),
    "nesterov": partial(optim.SGD, momentum=0.9, nesterov=True),
    "adafactor": partial(optim.Adafactor, foreach=True),
    "groups": lambda ws: optim.Adam([{"params": ws[:2], "amsgrad": True}, {"params": ws[2:], "foreach": True}]),
    "named": lambda ws: optim.AdamW((str(at), weight) for at, weight in enumerate(ws)),
    "other": partial(Noisy, copies=3),
}


@pytest.mark.parametrize("make", OWN.values(), ids=OWN)
def test_an_optimizer_costs_what_it_takes(make, device):
    optimizer = make(weights_on(device))
    assert_covers(read_optimizer(optimizer), optimizer)


@pytest.mark.parametrize("kind", ["muon", "bfloat16", "transformers", "8 bits"])
def test_state_of_other_shapes_and_types(kind):
    weights = weights_on("cpu", [(300, 200), (200, 300)], torch.bfloat16 if kind == "bfloat16" else torch.float32)
    if kind == "transformers":
        optimizer = pytest.importorskip("transformers").Adafactor(weights)
    elif kind == "8 bits":
        optimizer = pytest.importorskip("bitsandbytes").optim.AdamW(weights, optim_bits=8)
    else:
        optimizer = optim.Muon(weights) if kind == "muon" else optim.Adafactor(weights)
    cost, real = read_optimizer(optimizer).cost([], CPU), measured(optimizer)
    assert real.state_bytes <= cost.state_bytes <= 1.25 * real.state_bytes
    # A product in bfloat16 has a workspace of its own, which is taken to grow with the weights.
    assert real.step_bytes <= cost.step_bytes <= (2 if kind in ("muon", "bfloat16") else 1.25) * real.step_bytes


def test_one_optimizer_for_each_weight_steps_one_at_a_time():
    weights = weights_on("cpu")
    each = {weight: optim.Adam([weight], foreach=True) for weight in weights}
    cost = read_optimizer(each).cost([], CPU)
    assert read_optimizer(list(each.values())).cost([], CPU) == cost
    real = [measured(optimizer) for optimizer in each.values()]
    assert cost.state_bytes == sum(one.state_bytes for one in real)
    assert cost.step_bytes == cost.one_step_bytes == max(one.step_bytes for one in real)


def test_only_the_optimizers_own_trained_weights_count():
    weights = weights_on("cpu", [(100, 100), (200, 100), (400, 100)])
    optimizer = optim.SGD(weights[:2], momentum=0.9)
    spec = read_optimizer(SimpleNamespace(optimizer=optimizer))
    assert spec.cost(weights, CPU).state_bytes == 120_000
    optimizer.add_param_group({"params": weights[2:]})
    assert spec.cost(weights[:1], CPU).state_bytes == 280_000
    weights[0].requires_grad_(False)
    assert spec.cost([], CPU).state_bytes == read_optimizer("momentum").cost(2 * weights, CPU).state_bytes == 240_000


def test_the_state_that_exists_is_listed():
    optimizer = optim.SGD(weights_on("cpu"), momentum=0.9)
    spec = read_optimizer(optimizer)
    assert spec.state_tensors() == []
    real = measured(optimizer)
    assert sum(tensor.nbytes for tensor in spec.state_tensors()) == real.state_bytes


@pytest.mark.parametrize("make", [partial(Noisy, copies=0), partial(optim.AdamW, lr=torch.tensor(0.1))])
def test_nothing_of_the_users_is_touched(make):
    weights, calls = weights_on("cpu"), []
    optimizer = make(weights)
    optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_pre_hook(lambda *_: calls.append("own"))
    before, generator = copy.deepcopy(optimizer.state_dict()), torch.get_rng_state()
    with register_optimizer_step_post_hook(lambda *_: calls.append("global")):
        read_optimizer(optimizer).cost(weights, CPU)
    assert not calls and optimizer.state_dict() == before and torch.equal(torch.get_rng_state(), generator)
    assert all(weight.grad is None and weight.eq(1).all() for weight in weights)


def test_a_huge_model_is_costed_in_little_memory():
    weights, costs = [nn.Parameter(torch.ones(()).expand(50_000, 8192)) for _ in range(8)], []
    assert hardware(CPU).peak_bytes(lambda: costs.append(read_optimizer("adamw").cost(weights, CPU))) < 2**20
    assert costs[0].state_bytes == 8 * (2 * 50_000 * 8192 * 4 + 4)


@pytest.mark.parametrize("is_named", [True, False])
def test_a_copy_is_plain_data_with_the_same_cost(is_named):
    weights = weights_on("cpu")
    spec = read_optimizer("AdamW" if is_named else Noisy(weights, copies=2))
    raw = pickle.dumps(spec)
    assert len(raw) < 300
    from_json = OptimizerSpec.from_data(json.loads(json.dumps(spec.to_data())))
    for other in (pickle.loads(raw), copy.deepcopy(copy.deepcopy(spec)), from_json):
        assert (other.name, other.optimizers) == (spec.name, ())
        assert other.cost(weights, CPU) == spec.cost(weights, CPU)


@pytest.mark.parametrize("given", ["adamz", "lbfgs", None, 3, optim.AdamW, [], ["adamw"], nn.Linear(1, 1)])
def test_what_is_no_optimizer_is_refused(given):
    with pytest.raises(CheckmateError, match=r"There is no optimizer .* adamw"):
        read_optimizer(given)


def test_an_optimizer_that_cannot_be_tried_is_refused():
    with pytest.raises(CheckmateError, match=r"LBFGS .*closure.* the name of one"):
        read_optimizer(optim.LBFGS(weights_on("cpu"))).cost([], CPU)
