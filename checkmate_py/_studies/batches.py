"""A model at other batch sizes than its example's, and the memory that each leaves for a pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._core.errors import CheckmateError, OpTooLarge
from .._measure.optimizers import OptimizerSpec
from .._measure.outputs import outputs_in
from .._measure.trainee import Trainee
from .._planning.account import Account
from .._planning.allowance import Allowance
from .._torch import private
from .._torch.device import hardware, is_out_of_memory
from .faults import fault_of, reason_of
from .twin import twin

T = TypeVar("T")


@dataclass(frozen=True)
class Measured:
    """A pass that adds to the gradients of an earlier one. `outside_bytes` are outputs that a loss is computed from."""

    batch: int
    peak_bytes: int
    output_bytes: int
    outside_bytes: int


class Batches:
    """Steps run on a copy of the model, which shares its weights."""

    def __init__(self, given: Trainee, memory_bytes: int, optimizer: OptimizerSpec) -> None:
        self.example = example = twin(given, shares_weights=True)
        self.weights = [weight for weight in example.model.parameters() if weight.requires_grad]
        if any(tensor.is_nested or tensor.layout != torch.strided for tensor in example.inputs):
            raise CheckmateError("max_batch cannot repeat a sparse or nested input. Pass a dense or padded one.")
        self._length = next((len(tensor) for tensor in example.inputs if tensor.ndim), 0)
        if not self.weights or not self._length:
            raise CheckmateError("max_batch needs a model with weights to train, and an example batch of tensors.")
        is_built = not any(map(is_lazy, given.model.parameters()))
        if optimizer.optimizers and not is_built:
            raise CheckmateError("The optimizer has weights of lazy layers. Call the model once, or give a name.")
        self._allowance = _allowance(given if is_built else example, memory_bytes, optimizer)
        self.fault_at_one = ""

    def _is_batched(self, tensor: Tensor) -> bool:
        return bool(tensor.ndim) and len(tensor) == self._length

    def sized(self, batch: int) -> Trainee:
        def repeat(tensor: Tensor) -> Tensor:
            part = tensor.detach()[torch.arange(batch) % self._length] if self._is_batched(tensor) else tensor.detach()
            return part.requires_grad_(tensor.requires_grad)

        return Trainee(self.example.model, *private.tree_map_only(Tensor, repeat, _call_of(self.example)))

    def allowance(self, batch: int) -> Allowance:
        inputs = (tensor for tensor in self.example.inputs if tensor.device == self.example.device)
        nbytes = sum(x.nbytes // self._length * batch if self._is_batched(x) else x.nbytes for x in inputs)
        return replace(self._allowance, total=replace(self._allowance.total, input_bytes=nbytes))

    def spare_bytes(self, measured: Measured) -> int:
        """What is left at the fullest, in the pass or in the optimizer's step."""
        allowance = self.allowance(measured.batch)
        return min(allowance.pass_bytes(True) - measured.peak_bytes, allowance.output_bytes - measured.output_bytes)

    def measure(self, batch: int, drop_logits: bool = False) -> Measured:
        trainee, outputs, outside = self.sized(batch), list[int](), list[int]()

        def step() -> None:
            with torch.enable_grad():
                returned = trainee.model(*trainee.args, **trainee.kwargs)
            found = list(outputs_in(returned, drop_logits).values())
            trained = [output for output in found if output.requires_grad]
            if not trained:
                raise CheckmateError("No output of the model needs a gradient, so there is no training step to run.")
            losses = [output for output in trained if output.numel() == 1]
            outputs.extend(output.nbytes for output in found)
            outside.extend(output.nbytes for output in trained if not losses)
            leaves = [*self.weights, *(tensor for tensor in trainee.inputs if tensor.requires_grad)]
            with private.without_autocast():
                torch.autograd.backward(losses or trained, list(map(torch.ones_like, losses or trained)), inputs=leaves)
            torch.clear_autocast_cache()

        device = hardware(trainee.device)
        device.release_cached()  # what other sizes left would fragment it
        try:
            for weight in self.weights:
                weight.grad = torch.zeros_like(weight)
            return Measured(batch, device.peak_bytes(step), sum(outputs), sum(outside))
        finally:
            trainee.model.zero_grad()

    def attempt(self, work: Callable[[int], T], batch: int) -> T | None:
        """None if the device runs out, or if the model rejects a batch of one, as batch norm does."""
        try:
            return work(batch)
        except Exception as error:
            if isinstance(error, OpTooLarge) or is_out_of_memory(error) or self._rejects_one(batch):
                return None
            raise

    def _rejects_one(self, batch: int) -> bool:
        """After an error: raises the model's own, if it has one at any other size."""
        if (fault := fault_of(self.sized(batch))) is None:
            return False
        if batch == 1:
            self.fault_at_one = reason_of(fault)
            return True
        if own := fault_of(self.example):
            raise own from None
        raise CheckmateError(
            f"The model fails at a batch of {batch}, with {reason_of(fault)}. max_batch repeats the samples of each "
            f"input whose first size is {self._length}. Let the model take any batch size, and give an example whose "
            "batch size is no other input's first size."
        ) from fault


def _call_of(trainee: Trainee) -> tuple[tuple, dict]:
    return trainee.args, dict(trainee.kwargs)


def _allowance(trainee: Trainee, memory_bytes: int, optimizer: OptimizerSpec) -> Allowance:
    """On the CPU the process's other tensors are left out, as they may be a data set. A GPU is no larger than it is."""
    device = hardware(trainee.device)
    is_card = device.allocated_bytes() is not None
    account = Account(min(memory_bytes, device.capacity_bytes()) if is_card else memory_bytes, optimizer, True)
    account.begin(trainee.model, _call_of(trainee))
    account.meet(trainee.device, ())
    allowance = account.allowance()
    total = allowance.total if is_card else replace(allowance.total, other_bytes=0)
    return replace(allowance, total=total, waiting_bytes=0, is_second_call=False)
