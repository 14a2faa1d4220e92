"""Runs one forward under the recorder and the hooks."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core.errors import CheckmateError
from .._torch import private, private_autograd
from .._torch.private_autograd import next_node_number
from .backward import Backward, Program, Saved, unpack
from .costs import Costs
from .dispatch import Dispatch
from .ledger import Ledger, Log
from .packer import Packer
from .recorder import Recorder
from .scopes import Directory, FirstScope, Scope
from .stand_ins import Listener, listener, standing_in
from .values import OUTSIDE, whole

_UNDER_FUNC = (
    "torch.func's grad, vjp, jacrev and hessian allow no hooks on saved tensors, which live capture needs. Use "
    "torch.autograd.grad(..., create_graph=True) instead."
)

Hooks = tuple[Callable[..., Any], Callable[..., Any]]


def is_recording() -> bool:
    """Whether this thread is inside a live forward. A planned submodule is then just part of the outer model."""
    return listener() is not None


@dataclass
class Forward:
    """A forward that has run. Its backward can start once it has been given a program."""

    log: Log
    ledger: Ledger
    backward: Backward
    saved: list[Saved]
    returned: list[Tensor]  # the outputs that need a gradient
    held: list[Tensor]  # whatever else the user holds of this forward
    nodes: range  # autograd's numbers
    scopes: list[tuple[int, str, int]]
    function_bytes: dict[int, int]
    met_checkpoint: bool
    lines: dict[str, str]  # the directory's
    node_lines: dict[int, str]

    @property
    def kept(self) -> frozenset[int]:
        return frozenset(self.ledger.kept)

    def identity(self) -> tuple[Any, ...]:
        """Two forwards that agree in this can have the same program."""
        log, start = self.log, self.nodes.start
        saved = [(s.number, s.node - start, s.value and s.value.number) for s in self.saved]
        returned = [(tensor.shape, private_autograd.node_number(tensor.grad_fn) - start) for tensor in self.returned]
        parts: Any = log.entries, log.sizes, saved, returned, sorted(log.held)
        return *map(tuple, parts), len(self.nodes), log.copied_bytes, self.kept

    def follow(self, program: Program, outer: Hooks | None, on_end: Callable[[], None]) -> None:
        """`outer` are the user's own saved-tensor hooks, which get all that is kept."""
        self.backward.program, self.backward.on_end = program, on_end
        for number, value in self.ledger.kept.items():
            if number not in program.kept:
                value.drop()
        if outer is not None:
            for value in (*self.ledger.kept.values(), *self.ledger.fixed_values()):
                if value.tensor is not None and value.number != OUTSIDE and value.number not in self.log.held:
                    packed = outer[0](whole(value.tensor.untyped_storage(), value.tensor.dtype))
                    value.tensor, value.stowed = None, partial(outer[1], packed)
        self.ledger.kept.clear()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Each call leaves a dozen objects until backward. Going through them again and again would slow the host."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def record(
    function: Callable[..., Any],
    call: tuple[tuple[Any, ...], dict[str, Any]],
    directory: Directory,
    costs: Costs,
    limit_bytes: int,
    kept: Mapping[str, tuple[int, ...]] | None,
) -> tuple[Any, Forward]:
    """What the function returns for these args and kwargs, and its record. `kept` is as for the `Recorder`."""
    if private_autograd.saving_hooks_are_barred():
        raise CheckmateError(_UNDER_FUNC)
    directory.refresh()
    inputs = set(private.dense_storage_keys(private.tree_leaves(call)))
    ledger = Ledger(costs, limit_bytes, directory.buffers, inputs)
    scope = Scope(directory) if directory.lines else FirstScope(directory)
    recorder = Recorder(ledger, scope, costs, kept)
    packer, heard, first = Packer(recorder), Listener(recorder.expose), next_node_number()
    try:
        with (
            contextlib.nullcontext() if kept is None else _collector_paused(),
            private_autograd.around_every_module(scope.enter, scope.leave),
            standing_in(heard),
            torch.autograd.set_multithreading_enabled(False),  # a backward inside forward numbers its nodes here too
            torch.autograd.graph.saved_tensors_hooks(packer.pack, unpack),
            Dispatch(recorder),
        ):
            output = function(*call[0], **call[1])
    except BaseException as error:
        ledger.abandon()
        ledger.kept.clear()
        if isinstance(error, RuntimeError) and "support saved tensor hooks" in str(error):
            raise CheckmateError(_UNDER_FUNC) from error
        raise
    finally:
        packer.backward.interceptor, packer.recorder = None, None  # type: ignore[assignment]
    with private_autograd.without_subclass_methods(), private_autograd.without_modes():
        held = [tensor for tensor in ledger.close() if tensor.grad_fn is not None]
        # Asking for `grad_fn` makes a node, if the tensor is a view that was written to.
        returned = [leaf for leaf in private.tree_leaves(output) if isinstance(leaf, Tensor) and leaf.grad_fn]
        nodes = range(first, next_node_number())
        returned = [leaf for leaf in returned if private_autograd.node_number(leaf.grad_fn) in nodes]
    saved = [found for reference in packer.saved if (found := reference()) is not None]
    return output, Forward(
        ledger.log, ledger, packer.backward, saved, returned, held, nodes, scope.changes, recorder.function_bytes,
        heard.met_checkpoint, directory.lines, scope.node_lines,
    )  # fmt: skip
