"""Steers a step along eager's activations, so that rounding neither adds up nor flips a decision.

An activation that is within rounding of one of eager's is overwritten with eager's. So each ReLU, maximum and top-k
sees what it saw in eager, also in a recomputation. A larger difference is left alone, and reaches the results.
Activations are matched by their contents, so nothing here depends on which ops the step runs, or in which order.
"""

import contextlib
import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._core.errors import CheckmateError
from .._rewrites.fusion.kernels import Call, Onlooker
from .._torch import private
from .._torch.ops import is_pointwise
from .distance import distance, is_continuous, widened

_SAMPLE = 256  # elements
_SAMPLE_ERROR = 4  # a sample's distance is taken to be within this factor of the whole tensor's


@dataclass
class _Storage:
    """What is known of memory that the step allocated, until it is next written."""

    pointwise_op: Hashable | None
    seen: dict[Hashable, Tensor] = field(default_factory=dict)  # a sample, for each view of it


@dataclass(frozen=True)
class _Activation:
    offset: int
    sample: Tensor
    sample_norm: float  # as the whole tensor's norm predicts it
    pointwise_op: Hashable | None


@contextlib.contextmanager
def _room_checked() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckmateError(
            f"verify could not write eager's activations to a temporary file: {error}. "
            "Set TMPDIR to a folder with more room, or verify a smaller batch."
        ) from error


class Trail:
    """The activations that eager's forward read. They take more room than eager's peak, and so go to a file."""

    def __init__(self) -> None:
        with _room_checked():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._activations: dict[Hashable, list[_Activation]] = defaultdict(list)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # from a write that has failed before
            self._file.close()

    def add(self, tensor: Tensor, sample: Tensor, pointwise_op: Hashable | None) -> None:
        whole = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        norm = float(torch.linalg.vector_norm(whole)) * math.sqrt(len(sample) / whole.numel())
        norm = max(norm if math.isfinite(norm) else 0, float(sample.norm()), 1e-30)
        raw = whole.view(-1).view(torch.uint8).clone()  # a tensor that NumPy has seen can never be resized
        with _room_checked():
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(raw.numpy().data)
            self._file.flush()
        self._activations[tensor.shape, tensor.dtype].append(_Activation(offset, sample, norm, pointwise_op))

    def has_any_like(self, tensor: Tensor) -> bool:
        return (tensor.shape, tensor.dtype) in self._activations

    def nearest(self, tensor: Tensor, sample: Tensor, reach: float) -> tuple[float, Tensor, _Activation] | None:
        """The distance to the nearest activation within `reach`, and its contents."""
        alike, found = self._activations[tensor.shape, tensor.dtype], None
        apart = torch.linalg.vector_norm(torch.stack([other.sample for other in alike]) - sample, dim=1).tolist()
        for guess, at in sorted((far / alike[at].sample_norm, at) for at, far in enumerate(apart)):
            if guess > _SAMPLE_ERROR * reach or not reach:
                break
            raw = torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu")
            self._file.seek(alike[at].offset)
            self._file.readinto(raw.numpy().data)
            contents = raw.view(tensor.dtype).view(tensor.shape)
            if (far := distance(tensor.cpu(), contents).whole) < reach:
                reach, found = far, (far, contents, alike[at])
        return found


class _Watcher(private.TorchDispatchMode):
    """Visits the activations that ops read and make, once for each of their states. Weights and inputs are none."""

    supports_higher_order_operators = True

    def __init__(self, trail: Trail) -> None:
        super().__init__()
        self.trail = trail
        self._storages: dict[int, _Storage] = {}
        self._places: dict[tuple[int, torch.device], Tensor] = {}

    def wants(self, tensor: Tensor, is_operand: bool) -> bool:
        raise NotImplementedError

    def visit(self, tensor: Tensor, sample: Tensor, pointwise_op: Hashable | None) -> None:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(op, private.OpOverload) or op.is_view:
            return op(*args, **(kwargs or {}))
        operands = _plain_tensors((args, kwargs))
        for operand in operands:
            self._meet(operand, is_operand=True)
        result = op(*args, **(kwargs or {}))
        name, given = private.op_name(op).removesuffix("_"), set(map(private.storage_key, operands))
        is_elementwise = is_pointwise(op) or name == "_to_copy"
        pointwise_op = (name, *sorted(operand.shape for operand in operands)) if is_elementwise else None
        for made in _plain_tensors(result):
            key = private.storage_key(made)
            if key not in given or key in self._storages:
                self._storages[key] = _Storage(pointwise_op)
                if "empty" not in name:
                    self._meet(made, is_operand=False)
                elif _is_activation(made):  # what an earlier tensor left there could pass for an activation
                    made.fill_(math.nan)
        return result

    def _meet(self, tensor: Tensor, is_operand: bool) -> None:
        storage = self._storages.get(private.storage_key(tensor))
        if storage is None or not _is_activation(tensor) or not self.wants(tensor, is_operand):
            return
        view, sample = (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype), self._sample(tensor)
        # Compiled kernels write without an op, which only the sample shows.
        if view not in storage.seen or not torch.equal(storage.seen[view], sample):
            self.visit(tensor, sample, storage.pointwise_op)
            storage.seen[view] = self._sample(tensor)

    def _sample(self, tensor: Tensor) -> Tensor:
        key = tensor.numel(), tensor.device
        if key not in self._places:
            places = torch.randint(key[0], (_SAMPLE,), generator=torch.Generator().manual_seed(0), device="cpu")
            self._places[key] = places.to(tensor.device)
        return widened(tensor.detach().take(self._places[key]).cpu()).nan_to_num(0, 0, 0)


class Recording(_Watcher):
    """Around eager's step. Backward is linear in the gradients and decides nothing, so forward is enough."""

    def wants(self, tensor: Tensor, is_operand: bool) -> bool:
        return is_operand and _in_forward()

    def visit(self, tensor: Tensor, sample: Tensor, pointwise_op: Hashable | None) -> None:
        self.trail.add(tensor, sample, pointwise_op)


class Steering(_Watcher, Onlooker):
    """Around the other step. It corrects distances under `reach`.

    `largest` is the largest correction, and `total` is what those in forward add up to, as independent errors.
    """

    def __init__(self, trail: Trail, reach: float) -> None:
        super().__init__(trail)
        self.reach, self.largest, self.total = reach, 0.0, 0.0

    def wants(self, tensor: Tensor, is_operand: bool) -> bool:
        return self.trail.has_any_like(tensor)

    def visit(self, tensor: Tensor, sample: Tensor, pointwise_op: Hashable | None) -> None:
        if found := self.trail.nearest(tensor, sample, self.reach):
            far, contents, activation = found
            # A pointwise op differs from itself only if its operands do, and adding a mask makes any error look small.
            if far and (pointwise_op is None or pointwise_op != activation.pointwise_op):
                tensor.data.copy_(contents)
                self.largest = max(self.largest, far)
                self.total = math.hypot(self.total, far if _in_forward() else 0)

    def run_kernel(self, compiled: Call, op_by_op: Call) -> Sequence[Tensor]:
        """Its ops are steered one by one, and whatever the kernel computes otherwise than they do is added back."""
        steered = op_by_op()
        with private.modes_set_aside():
            for result, made, plain in zip(steered, compiled(), op_by_op(), strict=True):
                if is_continuous(made):
                    result.copy_(torch.where((error := made - plain).isfinite(), result + error, made))
                else:
                    result.copy_(torch.where(made == plain, result, made))
        return steered


def _in_forward() -> bool:
    return private.running_sequence_number() is None


def _plain_tensors(tree: Any) -> list[Tensor]:
    tensors = (leaf for leaf in private.tree_leaves(tree) if type(leaf) in (Tensor, torch.nn.Parameter))
    return [tensor for tensor in tensors if tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)]


def _is_activation(tensor: Tensor) -> bool:
    """A single number would match by chance, and an expanded tensor cannot be written."""
    is_expanded = any(step == 0 and n > 1 for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return is_continuous(tensor) and tensor.itemsize > 1 and tensor.numel() > 1 and not is_expanded
