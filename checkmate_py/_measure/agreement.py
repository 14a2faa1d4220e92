"""Tells a difference from eager that rounding explains from one that it does not."""

import math
import statistics
from typing import Any

import torch
from torch import Tensor

from .._torch import private
from .._torch.flags import ulp as ulp_of
from .._torch.ops import product_kind
from .trainee import Trainee

_NOISE_RUNS = 3
_NOISE_FACTOR = 5
_LEAST_TOLERANCE_ULPS = 1000  # but never above the next
_LEAST_TOLERANCE = 1e-4


class _Precision(private.TorchDispatchMode):
    ulp = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kind = op(*args, **(kwargs or {})), product_kind(op)
        for made in private.tree_leaves(result):
            if isinstance(made, Tensor) and made.is_floating_point():
                self.ulp = max(self.ulp, ulp_of(kind, made.dtype, made.device) if kind else torch.finfo(made.dtype).eps)
        return result


class Reference:
    """Eager's outcome, and how far moving the weights by an ulp moves each part of it.

    The ulp is the coarsest that eager's step computes with: that of a dtype, or of TF32 where that is allowed.
    """

    def __init__(self, eager: Trainee) -> None:
        self.outcome = eager.outcome()
        noise, generator = dict.fromkeys(self.outcome, 0.0), torch.Generator().manual_seed(0)
        weights = [weight.data for weight in eager.model.parameters() if weight.is_floating_point()]
        with eager.undone(), _Precision() as precision:
            eager.step()
        ulp = self.ulp = max([precision.ulp, *(torch.finfo(weight.dtype).eps for weight in weights)])
        for _ in range(_NOISE_RUNS):
            with eager.undone():
                for weight in weights:
                    ulps = torch.randn(weight.shape, generator=generator, dtype=torch.float64, device="cpu")
                    weight.mul_((1 + ulp * ulps).to(weight))
                shaken = eager.outcome()
            moved = {name: _distance(shaken.get(name), self.outcome[name]) for name in noise}
            noise = {name: max(noise[name], far if math.isfinite(far) else 0) for name, far in moved.items()}
        least = min(_LEAST_TOLERANCE_ULPS * ulp, _LEAST_TOLERANCE) or _LEAST_TOLERANCE
        # A ReLU that rounding flips can reach any gradient, so none is held tighter than the middle one.
        gradients = [amount for name, amount in noise.items() if name.startswith("gradient")]
        usual = statistics.median(gradients or [0.0])
        self.tolerances = {
            name: max(_NOISE_FACTOR * max(amount, usual if name.startswith("gradient") else 0), least)
            for name, amount in noise.items()
        }

    def drift(self, outcome: dict[str, Tensor]) -> tuple[float, str]:
        """The largest difference over its tolerance, and where: 0 is bit for bit, and up to 1 is rounding."""
        for name in sorted(outcome.keys() ^ self.outcome.keys()):
            return math.inf, name
        return max((_distance(outcome[n], want) / self.tolerances[n], n) for n, want in self.outcome.items())


def _distance(got: Tensor | None, want: Tensor) -> float:
    if got is None or (got.shape, got.dtype) != (want.shape, want.dtype) or not torch.equal(got.isnan(), want.isnan()):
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
