"""Runs a model's training step for measurement, and leaves no trace of it."""

import contextlib
import random
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._core.errors import CheckmateError
from .._torch import private
from .._torch.device import hardware
from .outputs import outputs_in

GRADIENT = "gradient of "

Outcome = dict[str, Tensor]


@dataclass(frozen=True)
class Trainee:
    """A model with its inputs. With `drop_logits`, a step ignores the logits of an output that has a loss."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    drop_logits: bool = False

    @property
    def inputs(self) -> list[Tensor]:
        return [leaf for leaf in private.tree_leaves((self.args, dict(self.kwargs))) if isinstance(leaf, Tensor)]

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in (*self.model.parameters(), *self.inputs)), torch.device("cpu"))

    @property
    def _leaves(self) -> dict[str, Tensor]:
        weights = {name: weight for name, weight in self.model.named_parameters() if not is_lazy(weight)}
        return {**weights, **{f"input {at}": x for at, x in enumerate(self.inputs)}}

    @property
    def gradient_bytes(self) -> int:
        """Of the weights, with the most that the allocator can add."""
        most = hardware(self.device).rounding().most
        return sum(most(weight.nbytes) for weight in self.model.parameters() if weight.requires_grad)

    def step(self, gain: float = 1.0) -> Outcome:
        """The outputs and the gradients, by name. No `.grad` is written, so no optimizer or DDP hook runs.

        Backward starts from the scalar outputs or, if there are none, from all. Their gradients are fixed numbers,
        times `gain`.
        """
        with torch.enable_grad():
            returned = self.model(*self.args, **self.kwargs)
        outputs = outputs_in(returned, self.drop_logits)
        wanted = {name: tensor for name, tensor in self._leaves.items() if tensor.requires_grad}
        trained = [output for output in outputs.values() if output.requires_grad]
        if not trained or not wanted:
            raise CheckmateError("No output of the model needs a gradient, so there is no training step to run.")
        roots = [output for output in trained if output.numel() == 1] or trained
        generator = torch.Generator(roots[0].device).manual_seed(0)
        with private.without_autocast():
            incoming = [torch.empty_like(root).normal_(generator=generator) for root in roots]
            incoming = incoming if gain == 1 else [gradient * gain for gradient in incoming]
            gradients = torch.autograd.grad(roots, list(wanted.values()), incoming, allow_unused=True)
        torch.clear_autocast_cache()
        found = {name: output.detach() for name, output in outputs.items()}
        return found | {GRADIENT + name: g for name, g in zip(wanted, gradients, strict=True) if g is not None}

    def peak_bytes(self) -> int:
        def run() -> None:
            self.step()

        with self.undone():
            return hardware(self.device).peak_bytes(run)

    def outcome(self, mode: private.TorchDispatchMode | None = None, gain: float = 1.0) -> Outcome:
        """All that one seeded step produces or changes. The step runs under `mode`."""
        devices = {torch.device("cpu"), self.device}
        with self.undone() as has_changed:
            random.seed(1)
            numpy.random.seed(1)
            for device in devices:
                hardware(device).set_generator_state(torch.Generator(device).manual_seed(1).get_state())
            with mode or contextlib.nullcontext():
                found = self.step(gain)
            found |= {f"buffer {name}": buffer for name, buffer in self.model.named_buffers() if not is_lazy(buffer)}
            found |= {f"value of {name}": tensor for name, tensor in self._leaves.items() if has_changed(tensor)}
            generators = {"Python's generator": random.getstate(), "NumPy's generator": numpy.random.get_state()}
            generators |= {f"the {device.type} generator": hardware(device).generator_state() for device in devices}
            generators |= {f"generator {name}": _state_of(own) for name, own in self._own_generators().items()}
            found |= {name: _as_tensor(state) for name, state in generators.items()}
            return {name: tensor.detach().to("cpu", copy=True) for name, tensor in found.items()}

    def _own_generators(self) -> dict[str, Any]:
        """Those that are arguments, or attributes of a module."""
        items = {f"argument {at}": x for at, x in enumerate(private.tree_leaves((self.args, dict(self.kwargs))))}
        for path, module in self.model.named_modules():
            items |= {f"{path}.{name}".lstrip("."): item for name, item in vars(module).items()}
        kinds = torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator
        return {name: x for name, x in items.items() if isinstance(x, kinds) and not isinstance(x, random.SystemRandom)}

    @contextlib.contextmanager
    def undone(self) -> Iterator[Callable[[Tensor], bool]]:
        """Puts back the weights, buffers and inputs, the modules' attributes, and the generators.

        It gives a function that tells whether one of those tensors has been written. A lazy layer stays built.
        """
        modules = [module for module in self.model.modules() if not is_unbuilt(module)]
        tables = [table for module in modules for table in (vars(module), private.own_buffers(module))]
        entries, python_state = [dict(table.items()) for table in tables], random.getstate()
        numpy_state = numpy.random.get_state()
        own = [(generator, _state_of(generator)) for generator in self._own_generators().values()]
        state = (*self.model.parameters(), *self.model.buffers(), *self.inputs)
        kept = {id(x): (x, x.data, x.data.to("cpu", copy=True)) for x in state if _is_dense(x)}

        def has_changed(tensor: Tensor) -> bool:
            return id(tensor) in kept and not torch.equal(tensor.data.cpu(), kept[id(tensor)][2])

        try:
            with hardware(torch.device("cpu")).generator_kept(), hardware(self.device).generator_kept():
                yield has_changed
        finally:
            random.setstate(python_state)
            numpy.random.set_state(numpy_state)
            for generator, before_it in own:
                _set_state(generator, before_it)
            for table, before in zip(tables, entries, strict=True):
                if isinstance(table, dict):  # TorchScript's is none, and its names are fixed
                    table.clear()
                for name, item in before.items():
                    table[name] = item
            for tensor, data, copy in kept.values():
                if has_changed(tensor):  # an expanded input cannot be written, and has not been
                    tensor.data = data  # forward may have given it other memory
                    data.copy_(copy)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _as_tensor(state: Any) -> Tensor:
    """A generator's state, as bytes that can be compared."""
    parts = [part.tolist() if hasattr(part, "tolist") else part for part in private.tree_leaves(state)]
    return torch.frombuffer(bytearray(repr(parts), "ascii"), dtype=torch.uint8)


def is_unbuilt(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.lazy.LazyModuleMixin) and cast(Any, module).has_uninitialized_params()


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or is_lazy(tensor))


def median_times_s(steps: Mapping[str, Callable[[], object]], rounds: int, device: torch.device) -> dict[str, float]:
    """Interleaved, and each relative to the first in its own round, so that a slow spell favours none."""
    times = [[hardware(device).time_s(step) for step in steps.values()] for _ in range(rounds)]
    base = statistics.median(row[0] for row in times)
    return {name: base * statistics.median(row[at] / row[0] for row in times) for at, name in enumerate(steps)}
