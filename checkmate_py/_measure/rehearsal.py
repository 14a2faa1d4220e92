"""Finds an optimizer's memory by stepping a new one of its kind on small stand-ins for the weights.

The step is real and on the real device, so it takes the user's path (foreach, fused, or another library's kernels),
which fake tensors would not. In a stand-in each long dimension is a prime of its own. So the size of an allocation
tells which dimensions it spans, and thus what it would be for the real weights.
"""

import copy
import enum
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from .._torch import private
from .._torch.allocator import highest
from .._torch.device import hardware

_LONGEST_KEPT = 64  # a matrix keeps over 4096 numbers, below which 8-bit optimizers keep their state in 32 bits
_ITEM_BYTES = (1, 2, 4, 8, 16)
_PAST_WARM_UP = 1000  # RAdam's first steps take less memory than its later ones
_STAGING_BLOCKS = 2  # that a GPU takes to reduce a long tensor, and not a stand-in
_PLAIN = (type(None), numbers.Number, str, enum.Enum, type, torch.dtype, torch.device)


@dataclass(frozen=True)
class OptimizerCost:
    """The whole state, and the temporaries of a step: of all the weights, and of the largest alone."""

    state_bytes: int
    step_bytes: int
    one_step_bytes: int


@dataclass(frozen=True)
class Part:
    """How to make one optimizer. `groups` have the real weights."""

    make: Callable[..., Optimizer]
    groups: list[dict[str, Any]]

    @staticmethod
    def like(optimizer: Optimizer, device: torch.device) -> "Part":
        """The new optimizer shares nothing with this one that a step could change."""

        def make(groups: list[dict[str, Any]]) -> Optimizer:
            known = vars(optimizer) | optimizer.defaults
            names = list(inspect.signature(type(optimizer)).parameters)[1:]
            new = type(optimizer)(groups, **_settings({name: known[name] for name in names if name in known}))
            if hasattr(new, "args"):  # bitsandbytes keeps the number of bits there
                new.args = copy.copy(known["args"])
            return new

        return Part(make, [group | {"params": trained_on(group["params"], device)} for group in optimizer.param_groups])

    @property
    def weights(self) -> list[Tensor]:
        return [weight for group in self.groups for weight in group["params"]]

    def layout(self) -> tuple[Any, ...]:
        return tuple(tuple((weight.shape, weight.dtype) for weight in group["params"]) for group in self.groups)


def local(tensor: Tensor) -> Tensor:
    """This rank's share of a sharded tensor, and any other as it is."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor  # type: ignore[attr-defined]


def trained_on(weights: Iterable[Tensor], device: torch.device) -> list[Tensor]:
    once = {id(weight): weight for weight in weights if weight.requires_grad and not is_lazy(weight)}
    return [local(weight) for weight in once.values() if weight.device == device]


def tensors_in(state: Iterable[Any]) -> list[Tensor]:
    """Each once. A tensor that wraps others, as a quantized or sharded one does, is replaced by them."""
    found: dict[int, Tensor] = {}
    for leaf in private.tree_leaves(list(state)):
        if hasattr(leaf, "__tensor_flatten__"):
            found |= {id(x): x for x in tensors_in(getattr(leaf, name) for name in leaf.__tensor_flatten__()[0])}
        elif isinstance(leaf, Tensor):
            found[id(leaf)] = leaf
    return list(found.values())


def _settings(options: dict[str, Any]) -> dict[str, Any]:
    """Copies of those that are plain data, or a tensor of one number as a learning rate can be."""

    def is_setting(leaf: Any) -> bool:
        return isinstance(leaf, _PLAIN) or inspect.isfunction(leaf) or (isinstance(leaf, Tensor) and leaf.numel() == 1)

    return {
        name: private.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), value)
        for name, value in options.items()
        if name not in ("params", "param_names") and all(map(is_setting, private.tree_leaves(value)))
    }


class _Scale:
    """Makes the stand-ins, and turns the size of an allocation for them into that for the real weights."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._short: dict[int, int] = {}
        prime = _LONGEST_KEPT
        for length in sorted({length for weight in weights for length in weight.shape}):
            prime = sympy.nextprime(prime) if length > _LONGEST_KEPT else prime
            self._short[length] = prime if length > _LONGEST_KEPT else length
        self._real = {size: size for size in _ITEM_BYTES}
        for shape in {weight.shape for weight in weights}:
            spans = [span for count in range(len(shape)) for span in itertools.combinations(shape, count + 1)]
            squares = [(length, length) for length in shape]
            for span, size in itertools.product(spans + squares, _ITEM_BYTES):
                self._real[size * math.prod(self._shrunk(span))] = size * math.prod(span)
        small = sum(math.prod(self._shrunk(weight.shape)) for weight in weights)
        self._ratio = sum(weight.numel() for weight in weights) / max(small, 1)

    def _shrunk(self, shape: Sequence[int]) -> list[int]:
        return [self._short[length] for length in shape]

    def stand_in(self, weight: Tensor) -> Tensor:
        small = nn.Parameter(torch.ones(self._shrunk(weight.shape), dtype=weight.dtype, device=weight.device))
        small.grad = torch.ones_like(small)
        return small

    def real_bytes(self, nbytes: int) -> int:
        """Any other size, as of a flat buffer or of a scale for each block, is taken to grow with all the weights."""
        return self._real.get(nbytes) or math.ceil(nbytes * self._ratio)


def rehearse(parts: Sequence[Part], device: torch.device) -> OptimizerCost:
    """The parts step one after another. The cost is the most that the allocator can count."""
    parts = [part for part in parts if part.weights]
    if not parts:
        return OptimizerCost(0, 0, 0)
    machine, scale = hardware(device), _Scale([weight for part in parts for weight in part.weights])
    rounding, optimizers, others = machine.rounding(), list[Optimizer](), list[Tensor]()

    def counted(nbytes: int) -> int:
        return rounding.most(scale.real_bytes(nbytes))

    def peak_bytes() -> int:
        found = highest(machine.requests(step, rounding), counted)
        return found and found + machine.is_asynchronous * _STAGING_BLOCKS * rounding.grain

    def step() -> None:
        for optimizer in optimizers:
            _step_without_hooks(optimizer)

    with (
        private.modes_set_aside(), private.without_autocast(), torch.inference_mode(False),
        hardware(torch.device("cpu")).generator_kept(), machine.generator_kept(),
    ):  # fmt: skip
        for part in parts:
            small = {id(weight): scale.stand_in(weight) for weight in part.weights}
            groups = [_settings(group) | {"params": [small[id(x)] for x in group["params"]]} for group in part.groups]
            optimizers.append(part.make([group for group in groups if group["params"]]))
            getattr(optimizers[-1], "train", bool)()  # a schedule-free optimizer steps only in that mode
            largest = max(part.weights, key=lambda weight: weight.nbytes)
            others += [stand_in for key, stand_in in small.items() if key != id(largest)]
        step()
        states = [state for optimizer in optimizers for state in optimizer.state.values()]
        for state in states:
            if isinstance(state, dict) and "step" in state:
                state["step"] += _PAST_WARM_UP
        step_bytes = peak_bytes()
        state_bytes = sum(counted(tensor.nbytes) for tensor in tensors_in(states) if tensor.device == device)
        for stand_in in others:
            stand_in.grad = None
        return OptimizerCost(state_bytes, step_bytes, peak_bytes())


def _step_without_hooks(optimizer: Optimizer) -> None:
    """torch wraps `step` to call the hooks, of which some are for all optimizers."""
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)
