"""Gradients that generated code cannot give, for which the traced ops run once more, in eager."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.errors import AutogradError
from .._torch import private
from .._torch.device import hardware
from .._torch.private_autograd import is_batched, without_batching


def unusual_need(incoming: Sequence[Tensor | None]) -> str | None:
    """What this backward asks of the model that generated code cannot do."""
    if torch.is_grad_enabled():
        return "be differentiated twice (create_graph=True)"
    if any(gradient is not None and is_batched(gradient) for gradient in incoming):
        return "take a batch of gradients (is_grads_batched=True, or vmap)"
    return None


def refusal(need: str, when: str = "") -> AutogradError:
    return AutogradError(f'A traced model cannot {need}{when}. Pass capture="live" to optimize for steps that need it.')


class Rerun:
    """Make it just before forward. `function` is None if forward reads state that it also changes.

    It keeps no argument alive. `written` are those that forward changes, and `on_use` hears why it was needed.
    """

    def __init__(
        self, function: Callable[..., Any] | None, arguments: Sequence[Any], written: Collection[int],
        device: torch.device, draws: bool, on_use: Callable[[str], None],
    ) -> None:  # fmt: skip
        self._function, self._written, self._on_use, self._kind = function, written, on_use, device.type
        self._versions = [private.version(a) if isinstance(a, Tensor) else None for a in arguments]
        self._arguments = [a if v is None else weakref.ref(a) for a, v in zip(arguments, self._versions, strict=True)]
        self._autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        generators = {torch.default_generator, hardware(device).generator()} if draws else ()
        self._generators = [(generator, generator.clone_state()) for generator in generators]

    def gradients(
        self, incoming: Sequence[Tensor | None], need: str, hooks: Mapping[int, Callable[[Tensor], Tensor]]
    ) -> dict[int, Tensor | None]:
        """By the argument's number. `hooks` are for the outputs, by theirs."""
        arguments, outputs = self._forward(need)
        for at, hook in hooks.items():
            outputs[at].register_hook(hook)
        return _gradients(outputs, incoming, dict(enumerate(arguments)))

    def between(self, incoming: Sequence[Tensor | None], wanted: Collection[int], need: str) -> dict[int, Any]:
        """The gradients of the `wanted` outputs."""
        _, outputs = self._forward(need)
        return _gradients(outputs, incoming, {at: outputs[at] for at in wanted})

    def _forward(self, need: str) -> tuple[list[Any], list[Tensor]]:
        self._on_use(need)
        if self._function is None:
            raise refusal(need, " if its forward changes state that it reads, as spectral norm does")
        with torch.enable_grad(), without_batching(), contextlib.ExitStack() as stack:
            arguments = [self._argument(at, need) for at in range(len(self._arguments))]
            stack.enter_context(torch.autocast(self._kind, *self._autocast, cache_enabled=False))
            for generator, then in self._generators:
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(then.get_state())
            return arguments, [item for item in self._function(*arguments) if isinstance(item, Tensor)]

    def _argument(self, at: int, need: str) -> Any:
        """A view stands between the rerun and the real tensor, whose hooks must run only once."""
        argument, version = self._arguments[at], self._versions[at]
        if version is None:
            return argument
        tensor = argument()
        if tensor is None or (at not in self._written and private.version(tensor) != version):
            raise refusal(need, " once one of its inputs or weights has been freed or changed")
        return tensor.clone() if at in self._written else tensor.view_as(tensor)


def _gradients(outputs: list[Tensor], incoming: Sequence[Tensor | None], of: dict[int, Any]) -> dict[int, Any]:
    pairs = [(y, dy) for y, dy in zip(outputs, incoming, strict=True) if dy is not None and y.requires_grad]
    wanted = {at: item for at, item in of.items() if isinstance(item, Tensor) and item.requires_grad}
    found = torch.autograd.grad(
        [y for y, _ in pairs], list(wanted.values()), [dy for _, dy in pairs],
        create_graph=torch.is_grad_enabled(), allow_unused=True,
    )  # fmt: skip
    return dict(zip(wanted, found, strict=True))
