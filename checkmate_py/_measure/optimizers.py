"""The optimizer that a user names or gives, and the memory that it takes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._core.errors import CheckmateError, brief
from .._core.fields import Fields
from .._torch.device import hardware, is_out_of_memory
from .rehearsal import OptimizerCost, Part, local, rehearse, tensors_in, trained_on

__all__ = ["OptimizerCost", "OptimizerSpec", "read_optimizer"]

# All but these step any dense weight, and need no closure.
_UNNAMED = ("Optimizer", "LBFGS", "SparseAdam", "Muon")
_NAMED: dict[str, Callable[..., Optimizer]] = {
    name.lower(): kind for name, kind in vars(torch.optim).items() if isinstance(kind, type) and name not in _UNNAMED
} | {"momentum": partial(torch.optim.SGD, momentum=0.9)}


class OptimizerSpec:
    """A name, or the user's own optimizers. A copy or a pickle of the latter has only their cost, as `recorded`."""

    def __init__(self, name: str, optimizers: Iterable[Optimizer] = (), recorded: OptimizerCost | None = None) -> None:
        self.name, self.optimizers, self._recorded = name, tuple(optimizers), recorded
        self._costs: dict[Any, OptimizerCost] = {}

    def cost(self, weights: Iterable[Tensor], device: torch.device) -> OptimizerCost:
        """For those of `weights` that are trained on `device`. The user's own optimizers know their weights."""
        if self._recorded:
            return self._recorded
        device = hardware(device).device
        if self.optimizers:
            parts = [Part.like(optimizer, device) for optimizer in self.optimizers]
        else:
            parts = [Part(_NAMED[self.name], [{"params": trained_on(weights, device)}])]
        key = device, tuple(part.layout() for part in parts)
        if key not in self._costs:
            self._costs[key] = self._rehearsed(parts, device)
        cost = self._costs[key]
        held_bytes = sum(tensor.nbytes for tensor in self.state_tensors() if tensor.device == device)
        return OptimizerCost(max(cost.state_bytes, held_bytes), cost.step_bytes, cost.one_step_bytes)

    def _rehearsed(self, parts: list[Part], device: torch.device) -> OptimizerCost:
        try:
            return rehearse(parts, device)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise CheckmateError(
                f"Cannot tell how much memory the optimizer {self.name} takes: a trial step on small weights fails "
                f"with {type(error).__name__}: {str(error).partition(chr(10))[0].rstrip('.')}. Choose another, or "
                f"give as `optimizer` the name of one that takes as much memory: {_names()}."
            ) from error

    def state_tensors(self) -> list[Tensor]:
        """The state that exists now, on any device. A name has none."""
        return [tensor for optimizer in self.optimizers for tensor in tensors_in(optimizer.state.values())]

    def weights(self) -> list[Tensor]:
        """Those of the user's own optimizers. A name has none."""
        return [weight for each in self.optimizers for group in each.param_groups for weight in group["params"]]

    def to_data(self) -> dict[str, Any]:
        """The cost is that on the device with the most of the weights."""
        cost, held = self._recorded, dict[torch.device, int]()
        for weight in self.weights():
            held[weight.device] = held.get(weight.device, 0) + local(weight).nbytes
        if held:
            cost = self.cost((), max(held, key=held.__getitem__))
        return {"name": self.name} | ({"cost": list(astuple(cost))} if cost else {})

    @staticmethod
    def from_data(data: Any) -> "OptimizerSpec":
        fields = Fields(data, "The optimizer")
        if fields.get("cost", None) is None:
            return read_optimizer(fields.text("name"))
        if len(cost := fields.counts("cost")) != 3:
            raise CheckmateError(f"The optimizer's cost must be three numbers, found {brief(cost)}.")
        return OptimizerSpec(fields.text("name"), recorded=OptimizerCost(*cost))

    def __reduce__(self) -> tuple[Any, ...]:
        return OptimizerSpec.from_data, (self.to_data(),)

    def __repr__(self) -> str:
        return f"OptimizerSpec({self.name!r})"


def read_optimizer(given: object) -> OptimizerSpec:
    """Read a name, an optimizer, or a list or dict of optimizers."""
    if isinstance(given, OptimizerSpec):
        return given
    if isinstance(given, str):
        if given.lower() not in _NAMED:
            raise CheckmateError(f"There is no optimizer {brief(given)}. Choose from: {_names()}.")
        return OptimizerSpec(given.lower())
    several = given.values() if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else [given]
    optimizers = list({id(inner): inner for inner in map(_unwrapped, several)}.values())
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise CheckmateError(
            f"There is no optimizer {brief(given)}. Give an optimizer that is already made, a list or dict of them, "
            f"or a name: {_names()}."
        )
    return OptimizerSpec(" and ".join(dict.fromkeys(type(each).__name__ for each in optimizers)), optimizers)


def _unwrapped(given: Any) -> Any:
    """accelerate and Lightning keep the real one as `optimizer`, and ZeroRedundancyOptimizer its share as `optim`."""
    for name in ("optimizer", "optim"):
        if isinstance(inner := getattr(given, name, None), Optimizer) and inner is not given:
            return _unwrapped(inner)
    return given


def _names() -> str:
    return ", ".join(sorted(_NAMED))
