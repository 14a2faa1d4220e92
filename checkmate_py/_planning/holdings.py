"""What the process holds on a device, as far as Python's collector can see."""

import gc
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._torch import private_autograd, private_storage

T = TypeVar("T")

Storages = dict[int, int]
"""The bytes of each storage, by its key."""


def storages(tensors: Iterable[object], device: torch.device) -> Storages:
    """Views of one storage count once. A wrapper, such as a DTensor, counts as the tensors inside it."""
    found: Storages = {}
    with private_autograd.without_subclass_methods():
        for tensor in tensors:
            if isinstance(tensor, Tensor):
                found.update(private_storage.sizes(tensor, device))
    return found


@dataclass(frozen=True)
class Holdings:
    tensors: list[Tensor]
    optimizers: list[Optimizer]
    replicated: list[DistributedDataParallel]

    @staticmethod
    def find() -> "Holdings":
        """It takes a few tenths of a second in a process that has loaded large libraries."""
        gc.collect()
        everything = gc.get_objects()
        kinds = set(map(type, everything))

        def instances(base: type[T]) -> list[T]:
            wanted = {kind for kind in kinds if base in type.mro(kind)}
            return [item for item in everything if type(item) in wanted]

        return Holdings(instances(Tensor), instances(Optimizer), instances(DistributedDataParallel))

    def in_buckets(self) -> set[int]:
        """The ids of the weights whose gradients are views of DDP's buckets."""
        viewing = (each for each in self.replicated if getattr(each, "gradient_as_bucket_view", False))
        return {id(weight) for each in viewing for weight in each.module.parameters()}

    def nbytes(self, device: torch.device) -> int:
        """With the weights' gradients, and with DDP's buckets, which have their size. Python holds neither."""
        weights = [tensor for tensor in self.tensors if isinstance(tensor, Parameter) and tensor.is_leaf]
        in_buckets = self.in_buckets()
        found = storages([*self.tensors, *(weight.grad for weight in weights)], device)
        views = storages((weight.grad for weight in weights if id(weight) in in_buckets), device)
        shared = {id(w): w for each in self.replicated if hasattr(each, "reducer") for w in each.module.parameters()}
        bucket_bytes = sum(w.nbytes for w in shared.values() if w.requires_grad and w.device == device)
        return sum(found.values()) - sum(views.values()) + bucket_bytes
