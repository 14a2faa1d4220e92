"""The plan takes the place of a model's own gradient checkpointing, and works with one around the call."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import private_autograd
from .functions import name_of

log = logging.getLogger("checkmate_py")

_FUNCTION = "_gradient_checkpointing_func"  # what transformers and diffusers call in place of a layer

_told: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def switchable(model: nn.Module) -> list[nn.Module]:
    """The modules that have Hugging Face's switch. A trainer may turn it on at any time."""
    return [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]


@contextlib.contextmanager
def plain_layers(model: nn.Module, modules: Sequence[nn.Module]) -> Iterator[None]:
    """For one call. The switch itself stays on, as it also turns the key-value cache off."""
    own = [(vars(m), vars(m)[_FUNCTION]) for m in modules if m.gradient_checkpointing and vars(m).get(_FUNCTION)]
    if own and any(module.training for module in modules):
        note_replaced(model)
    for attributes, _ in own:
        attributes[_FUNCTION] = _just_call
    try:
        yield
    finally:
        for attributes, function in own:
            attributes[_FUNCTION] = function


def note_replaced(model: nn.Module) -> None:
    if model not in _told:
        _told.add(model)
        log.warning(
            "The plan takes the place of the gradient checkpointing in %s. checkmate_py.restore gives it back.",
            name_of(model),
        )


def run_again_in_backward(outputs: Sequence[Tensor], pack: Callable[..., Any], unpack: Callable[..., Any]) -> None:
    """Has a checkpoint around the call run its function a second time, as it does in eager.

    Nothing that it computes is needed, but its side effects are part of the training: a batch norm updates twice.
    """
    token, passes = pack(torch.empty(0)), set[int]()

    def ask(_: Any) -> None:
        if (number := private_autograd.backward_pass()) not in passes:
            passes.add(number)
            unpack(token)

    for output in outputs:
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(ask)


def _just_call(layer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return layer(*args, **kwargs)
