"""The part of a run's memory that is slow to count and seldom changes: the model, its optimizer and the rest."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.errors import CheckmateError
from .._measure.optimizers import OptimizerCost, OptimizerSpec, read_optimizer
from .holdings import Holdings, storages

log = logging.getLogger("checkmate_py")

ASSUMED = "adamw"


@dataclass(frozen=True)
class Optimizers:
    """`counted` says how much memory they take, and `found` are those that have the state."""

    counted: OptimizerSpec
    found: OptimizerSpec | None
    is_assumed: bool

    @staticmethod
    def of(
        given: OptimizerSpec | None, holdings: Holdings, weights: Sequence[Tensor], device: torch.device
    ) -> "Optimizers":
        if given and given.optimizers:
            return Optimizers(given, given, False)
        own = set(map(id, weights))
        candidates = (each for each in holdings.optimizers if hasattr(each, "param_groups"))
        ours = [
            each for each in candidates if any(id(w) in own for group in each.param_groups for w in group["params"])
        ]
        found = read_optimizer(ours) if ours else None
        if found and not given:
            try:
                found.cost(weights, device)
                return Optimizers(found, found, False)
            except CheckmateError as error:
                log.warning("%s Until then, %s is assumed.", error, ASSUMED)
        return Optimizers(given or read_optimizer(ASSUMED), found, given is None)

    def state_count(self) -> int:
        """It changes when state is made."""
        return sum(len(each.state) for each in self.found.optimizers) if self.found else 0


class Gradients(NamedTuple):
    present_bytes: int
    staying_bytes: int  # after a backward


@dataclass(frozen=True)
class Census:
    """`trained` has the model's own weights with their gradients' sizes, and `foreign` the others that are stepped.

    A gradient that lies in a bucket of DDP's has no size of its own. `state_bytes` is the state that exists.
    """

    parameter_bytes: int
    buffer_bytes: int
    state_bytes: int
    cost: OptimizerCost
    trained: list[tuple[Tensor, int]]
    foreign: list[tuple[Tensor, int]]
    has_bucket_views: bool
    trained_bytes: int

    @property
    def held_bytes(self) -> int:
        return self.parameter_bytes + self.buffer_bytes + self.state_bytes

    def gradients(self, releasing: set[int]) -> tuple[Gradients, Gradients]:
        """The own and the foreign ones, as they are now. Hooks use up those of the `releasing` weights."""

        def count(weights: list[tuple[Tensor, int]]) -> Gradients:
            missing = [(weight, nbytes) for weight, nbytes in weights if weight.grad is None]
            whole = sum(nbytes for _, nbytes in weights)
            passing = sum(nbytes for weight, nbytes in missing if id(weight) in releasing) if releasing else 0
            return Gradients(whole - sum(nbytes for _, nbytes in missing), whole - passing)

        return count(self.trained), count(self.foreign)

    @staticmethod
    def take(
        weights: Sequence[Tensor], buffers: Sequence[Tensor], optimizers: Optimizers, in_buckets: set[int],
        device: torch.device,
    ) -> "Census":  # fmt: skip
        own, found = set(map(id, weights)), optimizers.found
        others = {id(w): w for w in (found.weights() if found else ()) if id(w) not in own}.values()

        def with_sizes(some: Sequence[Tensor]) -> list[tuple[Tensor, int]]:
            trained = (weight for weight in some if weight.requires_grad)
            return [(w, 0 if id(w) in in_buckets else own_bytes(w, device)) for w in trained]

        parameters = storages([*weights, *others], device)
        buffer_bytes = sum(nbytes for key, nbytes in storages(buffers, device).items() if key not in parameters)
        state = storages(found.state_tensors() if found else (), device)
        return Census(
            sum(parameters.values()), buffer_bytes, sum(state.values()),
            optimizers.counted.cost([*weights, *others], device), with_sizes(weights), with_sizes([*others]),
            not own.isdisjoint(in_buckets), sum(own_bytes(w, device) for w in weights if w.requires_grad),
        )  # fmt: skip


def own_bytes(tensor: Tensor, device: torch.device) -> int:
    """Of a view, just its own part of the storage."""
    return min(sum(storages([tensor], device).values()), tensor.numel() * tensor.element_size())
