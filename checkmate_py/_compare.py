"""Measures a model's training step, and compares what it computes with eager."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import _torch_private as private
from ._device import backend
from ._errors import CheckmateError

_NOISE_RUNS = 2
_NOISE_FACTOR = 5
_LEAST_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Trainee:
    """A model with its inputs."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def device(self) -> torch.device:
        tensors = [*self.model.parameters(), *private.tree_leaves((self.args, dict(self.kwargs)))]
        return next((t.device for t in tensors if isinstance(t, Tensor)), torch.device("cpu"))

    def forward_and_backward(self) -> list[Tensor]:
        """Backward starts from the scalar outputs or, if there are none, from fixed gradients for all outputs."""
        leaves = private.tree_leaves(self.model(*self.args, **self.kwargs))
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        trained = [output for output in outputs if output.requires_grad]
        if not trained:
            raise CheckmateError("No output of the model needs a gradient, so there is no training step to run.")
        roots = [output for output in trained if output.numel() == 1] or trained
        generator = torch.Generator(roots[0].device).manual_seed(0)
        torch.autograd.backward(roots, [torch.empty_like(root).normal_(generator=generator) for root in roots])
        return outputs

    def step(self) -> None:
        self.forward_and_backward()
        self.model.zero_grad(set_to_none=True)

    def peak_bytes(self) -> int:
        return backend(self.device).peak_bytes(self.step)

    def outcome(self) -> dict[str, Tensor]:
        """All that one seeded step produces. The buffers and the generator are put back afterwards."""
        with _kept(list(self.model.buffers())), backend(self.device).generator_kept():
            torch.manual_seed(1)
            found = {f"output {at}": output for at, output in enumerate(self.forward_and_backward())}
            found["the generator"] = torch.rand(4, device=self.device)
            found |= {f"gradient of {n}": p.grad for n, p in self.model.named_parameters() if p.grad is not None}
            found |= {f"buffer {name}": buffer for name, buffer in self.model.named_buffers()}
            found = {name: tensor.detach().to("cpu", copy=True) for name, tensor in found.items()}
        self.model.zero_grad(set_to_none=True)
        return found


@contextlib.contextmanager
def _kept(tensors: list[Tensor]) -> Iterator[None]:
    copies = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, copy in zip(tensors, copies, strict=True):
                tensor.copy_(copy)


def median_times_s(steps: Mapping[str, Callable[[], object]], rounds: int, device: torch.device) -> dict[str, float]:
    """Interleaved, and each relative to the first in its own round, so that a slow spell favours none."""
    times = [[backend(device).time_s(step) for step in steps.values()] for _ in range(rounds)]
    base = statistics.median(row[0] for row in times)
    return {name: base * statistics.median(row[at] / row[0] for row in times) for at, name in enumerate(steps)}


class Reference:
    """Eager's outcome, and how far rounding alone moves each part of it."""

    def __init__(self, eager: Trainee) -> None:
        self.outcome = eager.outcome()
        noise = dict.fromkeys(self.outcome, 0.0)
        generator, weights = torch.Generator().manual_seed(0), list(eager.model.parameters())
        for _ in range(_NOISE_RUNS):
            with _kept(list(weights)):
                with torch.no_grad():
                    for weight in (w for w in weights if w.is_floating_point()):
                        ulps = torch.randn(weight.shape, generator=generator) * torch.finfo(weight.dtype).eps
                        weight.mul_(1 + ulps.to(weight))
                shaken = eager.outcome()
            noise = {name: max(noise[name], _distance(shaken[name], self.outcome[name])) for name in noise}
        # A ReLU that rounding flips can reach any gradient, so none is held tighter than the middle one.
        gradients = [amount for name, amount in noise.items() if name.startswith("gradient")]
        usual = statistics.median(gradients or [0.0])
        self.tolerances = {
            name: max(_NOISE_FACTOR * max(amount, usual if name.startswith("gradient") else 0), _LEAST_TOLERANCE)
            for name, amount in noise.items()
        }

    def drift(self, other: Trainee) -> tuple[float, str]:
        """The largest difference over its tolerance, and where: 0 is bit for bit, and up to 1 is rounding."""
        outcome = other.outcome()
        for name in sorted(outcome.keys() ^ self.outcome.keys()):
            return math.inf, name
        return max((_distance(outcome[n], want) / self.tolerances[n], n) for n, want in self.outcome.items())


def _distance(got: Tensor, want: Tensor) -> float:
    if got.shape != want.shape or not torch.equal(got.isnan(), want.isnan()):
        return math.inf
    wide = torch.complex128 if want.is_complex() else torch.float64
    got, want = got.to(wide), want.to(wide)
    difference = torch.where((got == want) | want.isnan(), 0, got - want)
    return float(difference.norm() / want.nan_to_num(0, 0, 0).norm().clamp_min(1e-30))


def describe_drift(drift: float, where: str) -> str:
    if drift == 0:
        return "bit for bit as eager"
    return (
        f"as eager, to rounding (drift {drift:.2g})" if drift <= 1 else f"DIFFERS from eager in {where} ({drift:.2g})"
    )
