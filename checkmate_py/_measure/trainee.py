"""Runs a model's training step for measurement, and leaves no trace of it."""

import contextlib
import random
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from .._core.errors import CheckmateError
from .._torch import private
from .._torch.device import hardware


@dataclass(frozen=True)
class Trainee:
    """A model with its inputs."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def inputs(self) -> list[Tensor]:
        return [leaf for leaf in private.tree_leaves((self.args, dict(self.kwargs))) if isinstance(leaf, Tensor)]

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in (*self.model.parameters(), *self.inputs)), torch.device("cpu"))

    def step(self) -> dict[str, Tensor]:
        """The outputs and the gradients, by name. No `.grad` is written, so no optimizer or DDP hook runs.

        Backward starts from the scalar outputs or, if there are none, from fixed gradients for all outputs.
        """
        with torch.enable_grad():
            leaves = private.tree_leaves(self.model(*self.args, **self.kwargs))
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        wanted = {**dict(self.model.named_parameters()), **{f"input {at}": x for at, x in enumerate(self.inputs)}}
        wanted = {name: tensor for name, tensor in wanted.items() if tensor.requires_grad}
        trained = [output for output in outputs if output.requires_grad]
        if not trained or not wanted:
            raise CheckmateError("No output of the model needs a gradient, so there is no training step to run.")
        roots = [output for output in trained if output.numel() == 1] or trained
        generator = torch.Generator(roots[0].device).manual_seed(0)
        with private.without_autocast():
            incoming = [torch.empty_like(root).normal_(generator=generator) for root in roots]
            gradients = torch.autograd.grad(roots, list(wanted.values()), incoming, allow_unused=True)
        torch.clear_autocast_cache()
        found = {f"output {at}": output.detach() for at, output in enumerate(outputs)}
        return found | {f"gradient of {n}": g for n, g in zip(wanted, gradients, strict=True) if g is not None}

    def peak_bytes(self) -> int:
        def run() -> None:
            self.step()

        with self.undone():
            return hardware(self.device).peak_bytes(run)

    def outcome(self) -> dict[str, Tensor]:
        """All that one seeded step produces."""
        with self.undone():
            random.seed(1)
            numpy.random.seed(1)
            for device in {torch.device("cpu"), self.device}:
                hardware(device).set_generator_state(torch.Generator(device).manual_seed(1).get_state())
            found = self.step() | {"the generator": torch.rand(4, device=self.device)}
            found |= {f"buffer {name}": buffer for name, buffer in self.model.named_buffers()}
            return {name: tensor.detach().to("cpu", copy=True) for name, tensor in found.items()}

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Puts back the weights, buffers and inputs, the modules' attributes, and the generators."""
        tables = [table for module in self.model.modules() for table in (vars(module), private.own_buffers(module))]
        entries, python_state = [dict(table) for table in tables], random.getstate()
        numpy_state = numpy.random.get_state()
        own = [(item, item.get_state()) for t in tables for item in t.values() if isinstance(item, torch.Generator)]
        state = (*self.model.parameters(), *self.model.buffers(), *self.inputs)
        tensors = [tensor.data for tensor in state if _is_dense(tensor)]
        copies = [tensor.to("cpu", copy=True) for tensor in tensors]
        try:
            with hardware(torch.device("cpu")).generator_kept(), hardware(self.device).generator_kept():
                yield
        finally:
            random.setstate(python_state)
            numpy.random.set_state(numpy_state)
            for generator, before_it in own:
                generator.set_state(before_it)
            for table, before in zip(tables, entries, strict=True):
                table.clear()
                table.update(before)
            for tensor, copy in zip(tensors, copies, strict=True):
                if not torch.equal(tensor.cpu(), copy):  # an expanded input cannot be written, and has not been
                    tensor.copy_(copy)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or nn.parameter.is_lazy(tensor))


def median_times_s(steps: Mapping[str, Callable[[], object]], rounds: int, device: torch.device) -> dict[str, float]:
    """Interleaved, and each relative to the first in its own round, so that a slow spell favours none."""
    times = [[hardware(device).time_s(step) for step in steps.values()] for _ in range(rounds)]
    base = statistics.median(row[0] for row in times)
    return {name: base * statistics.median(row[at] / row[0] for row in times) for at, name in enumerate(steps)}
