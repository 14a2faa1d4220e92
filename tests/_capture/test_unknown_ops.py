"""An op from outside PyTorch may draw, or have effects that its schema does not tell of."""

import copy

import torch
import torch.nn.functional as F
from checks import assert_same, assert_trains_as_eager, capture, optimized, with_steps
from torch import nn

import checkmate_py as cm

CALLS = []


@torch.library.custom_op("checkmate_tests::tagged_jitter", mutates_args=())
def jitter(x: torch.Tensor, tag: int) -> torch.Tensor:
    CALLS.append(tag)
    return x * torch.rand_like(x)


jitter.register_fake(lambda x, tag: torch.empty_like(x))
jitter.register_autograd(lambda ctx, gradient: ((jitter(gradient, -2), jitter(gradient, -1))[1], None))


class Jittery(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        early = jitter(x, 10)  # needed last, so a schedule would put it off
        for at, layer in enumerate(self.layers):
            jitter(x.detach(), 20 + at)
            x = F.dropout(jitter(layer(x), at).tanh(), 0.25)
        return (x * early).sum()


def test_it_runs_once_in_eagers_order_even_if_unused():
    x = torch.randn(512, 16)

    def script(model):
        with torch.random.fork_rng():
            model(x).backward()  # planning runs it too
        CALLS.clear()
        model(x).backward()
        return list(CALLS)

    (schedule,) = cm.schedules(assert_trains_as_eager(Jittery(), script, capture="trace"))
    assert schedule.recomputed


@torch.library.custom_op("checkmate_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_fake(torch.empty_like)
double.register_autograd(lambda ctx, gradient: 2 * gradient)


class Twice(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        return (double(hidden) * double(hidden.tanh())).sum()


def test_a_stored_schedule_may_move_and_repeat_it(monkeypatch, empty_cache):
    model, x = Twice(8, 8), torch.randn(4, 8)
    with monkeypatch.context() as patch:
        patch.setattr("checkmate_py._capture.effects.is_known", lambda op: True)
        plain = cm.plan(model, (x,), budget="1GiB", solver="keep-all", exact=True)
    steps, first = list(plain.steps), ("double_1", "default")
    steps.remove(first)
    steps.insert(steps.index(("double_2", "default")) + 1, first)
    steps.insert(steps.index(("boundary_1", "default")) + 1, first)
    assert any(node.kept for node in capture(model, x)[0].graph.nodes)
    ours = cm.optimize(copy.deepcopy(model), schedule=with_steps(plain, steps))
    ours(x).backward()
    model(x).backward()
    assert_same(ours.weight.grad, model.weight.grad, 0)


def test_a_second_derivative_sees_the_same_draws():
    class Noisy(nn.Linear):
        def forward(self, x):
            return (super().forward(x).tanh() * jitter(x, 0)).sum()

    model, x, seen = Noisy(8, 8), torch.randn(4, 8), []
    for twin in (optimized(model), model):
        torch.manual_seed(1)
        seen.append((torch.autograd.grad(twin(x), twin.weight, create_graph=True), torch.rand(2)))
    assert_same(*seen, 0)
