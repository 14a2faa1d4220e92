"""Small models, and ways to hold a planned one against its eager twin."""

import copy
from itertools import accumulate

import torch
from torch import nn
from torch.utils._pytree import tree_flatten

import checkmate_py as cm
from checkmate_py._capture import Capture
from checkmate_py._case import Case

QUICK = 0.3


class Lambda(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Scored(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return loss_of(self.net(x))


def loss_of(output):
    return (output.float() - 0.5).pow(2).mean()


def convnet(depth=4, dropout=0.0, width=8):
    layers = [nn.Conv2d(3, width, 3, padding=1)]
    for _ in range(depth):
        layers += [nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        layers += [nn.Dropout(dropout)] if dropout else []
    return nn.Sequential(*layers, nn.MaxPool2d(2))


def perceptron(depth=4, width=16):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(depth))
    )


def images(batch=8, side=16, device="cpu"):
    return torch.randn(batch, 3, side, side, device=device)


def table(rows=512, device="cpu"):
    return torch.randn(rows, 16, device=device)


def optimized(model, budget="min", **options):
    return cm.optimize(copy.deepcopy(model), budget, time_limit=QUICK, **options)


def captured(model, *args):
    """The case, and the tensors that are its graph's inputs."""

    def look(trace, arguments):
        return Case.of("", trace, arguments, (args, {})), [*arguments, *trace.constants]

    return Capture(model.forward, "").peek(look, args, {})


def assert_same(got, want, tolerance):
    (got, got_tree), (want, want_tree) = tree_flatten(got), tree_flatten(want)
    assert got_tree == want_tree
    for a, b in zip(got, want, strict=True):
        if isinstance(b, torch.Tensor):
            assert a.requires_grad == b.requires_grad
            scale = float(b.detach().nan_to_num().abs().max()) if b.numel() and b.dtype != torch.bool else 0
            torch.testing.assert_close(a, b, rtol=0, atol=tolerance * max(scale, 1), equal_nan=True)
        else:
            assert a == b


def assert_trains_as_eager(model, script, tolerance=0.0, budget="min"):
    """Compare what `script` returns, the gradients, the state and the generator. No tolerance means exact=True."""
    ours, seen = optimized(model, budget, exact=tolerance == 0), []
    device = next(model.parameters()).device
    for twin in (copy.deepcopy(model), ours):
        torch.manual_seed(3)
        returned = script(twin)
        gradients = [parameter.grad for parameter in twin.parameters()]
        seen.append((returned, gradients, dict(twin.state_dict()), torch.rand(2, device=device)))
    assert_same(seen[1], seen[0], tolerance)
    assert cm.schedules(ours)
    return ours


def memory_of(work, device="cpu"):
    """The most that `work` holds, and what it leaves, read without the library's help."""
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    changes = sorted(
        (e.start_ns(), at, e.nbytes()) for at, e in enumerate(profile.kineto_results.events()) if e.nbytes()
    )
    levels = list(accumulate((change for *_, change in changes), initial=0))
    return max(levels), levels[-1]


def peak_of(model, *args):
    def step():
        model(*args).backward()
        model.zero_grad()

    step()
    return memory_of(step, args[0].device.type)[0]
