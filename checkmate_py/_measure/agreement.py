"""Tells a difference from eager that rounding explains from one that it does not.

The tolerances start narrow, and evidence is gathered only while some result is in doubt: first a step that is steered
along eager's activations, and then steps that show how far eager's own rounding moves each result.
"""

import contextlib
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._torch import private
from .._torch.flags import ulp as ulp_of
from .._torch.ops import product_kind
from .distance import SAME, UNLIKE, Distance, distance, is_continuous
from .steering import Recording, Steering, Trail
from .trainee import GRADIENT, Outcome, Trainee

_IN_DOUBT = 0.5  # of a tolerance
_MOST_NOISE_RUNS = 4
_MOST_DIRECTIONS = 16  # in which a tensor's rounding errors are taken to be independent
_COARSE = 1e-4  # an ulp above this is that of half precision or TF32


class _Precision(private.TorchDispatchMode):
    supports_higher_order_operators = True
    ulp = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kind = op(*args, **(kwargs or {})), product_kind(op)
        for made in private.tree_leaves(result):
            if isinstance(made, Tensor) and is_continuous(made):
                self.ulp = max(self.ulp, ulp_of(kind, made.dtype, made.device) if kind else torch.finfo(made.dtype).eps)
        return result


class Reference:
    """Eager's outcome. If the model is a planned one, `as_eager` is the context in which it runs as eager."""

    def __init__(
        self, eager: Trainee, as_eager: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    ) -> None:
        self._eager, self._as_eager = eager, as_eager
        self.outcome = self._run()

    def _run(self, mode: private.TorchDispatchMode | None = None, gain: float = 1.0) -> Outcome:
        with self._as_eager():
            return self._eager.outcome(mode, gain)

    @cached_property
    def ulp(self) -> float:
        """The coarsest that eager's step computes with: that of a dtype, or of TF32 where that is allowed."""
        self._run(precision := _Precision())
        return precision.ulp

    @property
    def least_tolerance(self) -> float:
        """What one op may differ by. Kernels sum in float32 or better, so in a coarse dtype they round about once."""
        return 2 * self.ulp if self.ulp > _COARSE else min(1000 * self.ulp, _COARSE)

    @property
    def reach(self) -> float:
        """What steering may correct. A norm subtracts the mean, and so magnifies the rounding of the op before it."""
        return 2 * self.least_tolerance

    @property
    def noise_factor(self) -> float:
        """How much worse than eager's another kernel may round. In float32 that depends on the order of a long sum."""
        return 4 if self.ulp > _COARSE else 64

    def drift(self, outcome: Outcome, trainee: Trainee | None = None) -> tuple[float, str]:
        """The largest difference over its tolerance, and where: 0 is bit for bit, and up to 1 is rounding.

        `trainee` gave the outcome. Without it no step is steered, so a flipped decision may count as a fault.
        """
        for name in sorted(outcome.keys() ^ self.outcome.keys()):
            return math.inf, name
        apart = _distances(outcome, self.outcome)
        for name, far in apart.items():
            if far == UNLIKE and is_continuous(self.outcome[name]):
                return math.inf, name
        if all(far == SAME for far in apart.values()):
            return 0.0, next(iter(apart))
        least, corrected = self.least_tolerance, 0.0
        tolerances = dict.fromkeys(apart, Distance(least, least))
        if trainee is not None and _in_doubt(apart, tolerances):
            steered, steering = self._steered(trainee)
            if corrected := steering.largest:
                # Steering explains nothing about a step that does not repeat itself, and only a GPU's may not.
                again = _distances(trainee.outcome() if trainee.device.type == "cpu" else outcome, outcome)
                apart = {name: _larger(steered.get(name, UNLIKE), again[name]) for name in apart}
                # A layer whose weights are rounded anew, as by folding, errs in backward as it does in forward.
                tolerances |= dict.fromkeys(_gradients(apart), Distance(least + steering.total, least + steering.total))
        for run in range(_MOST_NOISE_RUNS):
            for name, noise in self._noise(_in_doubt(apart, tolerances), run).items():
                tolerances[name] = _larger(tolerances[name], self._tolerance(noise, self.outcome[name].numel()))
        drift, worst = max((_share(far, tolerances[name]), name) for name, far in apart.items())
        return max(drift, corrected / self.reach), worst

    def _tolerance(self, noise: Distance, numel: int) -> Distance:
        """Rounding favours no direction, so a wrong factor shows in noise that is larger than itself."""
        if noise == UNLIKE:
            return SAME
        along = max(noise.along, noise.whole / math.sqrt(min(numel or 1, _MOST_DIRECTIONS)))
        return Distance(self.noise_factor * noise.whole, self.noise_factor * along)

    def _steered(self, trainee: Trainee) -> tuple[dict[str, Distance], Steering]:
        """The distances that remain."""
        with contextlib.closing(Trail()) as trail:
            want = self._run(Recording(trail))
            steering = Steering(trail, self.reach)
            return _distances(trainee.outcome(steering), want), steering

    def _noise(self, names: list[str], run: int) -> dict[str, Distance]:
        """How far other roundings move these results of eager's. That is far for a sum whose terms cancel."""
        noise: dict[str, Distance] = {}
        if gradients := _gradients(names):
            # Backward is linear, so a gain changes all its roundings and no decision.
            gain = 1 - (3 + 2 * run) * min(self.ulp, 2**-7)
            moved = self._run(gain=gain)
            noise |= {name: distance(moved.get(name), self.outcome[name], gain) for name in gradients}
        if others := [name for name in names if name not in noise and is_continuous(self.outcome[name])]:
            moved = self._with_shaken_weights(run)
            noise |= {name: distance(moved.get(name), self.outcome[name]) for name in others}
        return noise

    def _with_shaken_weights(self, seed: int) -> Outcome:
        generator, ulp = torch.Generator().manual_seed(seed), self.ulp
        with self._eager.undone():
            for weight in (weight.data for weight in self._eager.model.parameters() if _can_shake(weight)):
                ulps = torch.rand(weight.shape, generator=generator, dtype=torch.float64, device="cpu") * 2 - 1
                weight.copy_(weight.cpu() * (1 + ulp * ulps))
            return self._run()


def _can_shake(weight: Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(weight) and weight.is_floating_point()


def _distances(got: Outcome, want: Outcome) -> dict[str, Distance]:
    return {name: distance(got.get(name), tensor) for name, tensor in want.items()}


def _larger(first: Distance, second: Distance) -> Distance:
    return Distance(max(first.whole, second.whole), max(first.along, second.along))


def _share(far: Distance, tolerance: Distance) -> float:
    return max(far.whole / tolerance.whole, far.along / tolerance.along)


def _gradients(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.startswith(GRADIENT)]


def _in_doubt(apart: dict[str, Distance], tolerances: dict[str, Distance]) -> list[str]:
    return [name for name, far in apart.items() if _share(far, tolerances[name]) > _IN_DOUBT]


def describe_drift(drift: float, where: str) -> str:
    if drift == 0:
        return "bit for bit as eager"
    return (
        f"as eager, to rounding (drift {drift:.2g})" if drift <= 1 else f"DIFFERS from eager in {where} ({drift:.2g})"
    )
