"""Ways to plan a model quickly, to see what it runs, and to hold it against its eager twin."""

import copy
import dataclasses
from itertools import accumulate

import torch
from models import loss_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten_with_path

import checkmate_py as cm
from checkmate_py._capture import Capture
from checkmate_py._planning.captured import CapturedCall

QUICK = 0.1


def optimized(model, budget="min", **options):
    return cm.optimize(copy.deepcopy(model), budget, time_limit=QUICK, **options)


def capture(model, *args):
    """The captured call, and the tensors that are its graph's inputs."""

    def look(trace, arguments):
        return CapturedCall.of("", trace, arguments, (args, {})), [*arguments, *trace.constants]

    return Capture(model.forward, "").peek(look, args, {})


class Dispatched(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append(
            (op.overloadpacket.__name__, len(args[0]) if args and torch.is_tensor(args[0]) and args[0].ndim else 0)
        )
        return op(*args, **(kwargs or {}))

    def batches(self, name):
        return [batch for op, batch in self.calls if op == name]


def with_steps(schedule, steps):
    replay = cm.simulate(schedule.problem, steps)
    changes = {"steps": tuple(steps), "peak_bytes": replay.peak_bytes, "time": replay.time}
    return dataclasses.replace(schedule, solution=dataclasses.replace(schedule.solution, **changes))


def train(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(loss_of(model(batch)))
        losses[-1].backward()
        optimizer.step()
    return losses


def size_of(item):
    is_numbers = torch.is_tensor(item) and item.numel() and item.dtype != torch.bool
    return float(item.detach().nan_to_num(0, 0, 0).abs().max()) if is_numbers else 0.0


def assert_same(got, want, tolerance):
    """Each tensor may differ by `tolerance` of its own largest element.

    In some gradients all terms cancel, as in that of a bias before a norm. So a tensor may also differ by the rounding
    of the largest one in its list.
    """
    (got, got_tree), (want, want_tree) = tree_flatten_with_path(got), tree_flatten_with_path(want)
    assert got_tree == want_tree
    largest = {}
    for path, item in want:
        if torch.is_tensor(item) and item.is_floating_point():
            largest[path[:-1]] = max(largest.get(path[:-1], 0.0), size_of(item))
    for (_, a), (path, b) in zip(got, want, strict=True):
        if not torch.is_tensor(b):
            assert a == b
            continue
        assert a.requires_grad == b.requires_grad
        rounding = (2e-13 if b.dtype == torch.float64 else 4e-6) * largest.get(path[:-1], 0.0)
        allowed = max(tolerance * size_of(b), min(rounding, tolerance))
        torch.testing.assert_close(a, b, rtol=0, atol=allowed, equal_nan=True)


def assert_trains_as_eager(model, script, tolerance=0.0, budget="min", **options):
    """Compare what `script` returns, the gradients, the state and the generator. No tolerance means exact=True."""
    ours, seen = optimized(model, budget, exact=tolerance == 0, **options), []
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
