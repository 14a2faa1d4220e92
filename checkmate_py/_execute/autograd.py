"""Puts a Program under ordinary autograd, as a chain of Functions.

Backward enters at `_Head`, which takes the outputs' gradients, and then passes through one `_Link` for each bucket.
A link returns the gradients that its bucket finished, so hooks and DDP see them as early as they would in eager.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core.errors import AutogradError
from .._graph import Layout, runtime
from .._torch import private, private_autograd
from .._torch.flags import library_flags, with_library_flags
from .arena import Arena
from .overlap import Overlap
from .program import Program
from .rerun import Rerun, refusal, unusual_need
from .watch import Watch

_WATCHED = "give a hook, or retain_grad, the gradient of an output from which it has computed another"
_BETWEEN = "give the gradient of one of its outputs with respect to another"
_ONE_BY_ONE = "take a backward for each of its outputs without retain_graph=True"


class _Pending:
    """What one forward leaves for its backward. The autograd nodes own it, and it owns none of them."""

    def __init__(self, program: Program, inputs: list[Any], saved: list[Any], arena: Arena, block: Any) -> None:
        self.program, self.arena, self.block = program, arena, block
        self.inputs = {source: inputs[source] if source >= 0 else _copy(inputs[~source]) for source in program.sources}
        self.versions = {source: private.version(tensor) for source, tensor in self.inputs.items()}
        self.saved: list[Any] | None = saved
        self.output_versions = [private.version(saved[at]) for at in program.shared_saved]
        self.running: Iterator[list[Any]] | None = None
        self.steady: list[set[int]] = []
        self.flags = library_flags()
        self.rerun: Rerun | None = None
        self.on_end: Callable[[], None] | None = None
        self.watches: list[tuple[int, Watch, frozenset[int]]] = []  # an output, and those computed from it
        self.overlaps: list[Overlap] = []
        self.unused = {at for at, tangent in enumerate(program.graph.tangents) if tangent is not None}

    def start(self, gradients: tuple[Tensor | None, ...]) -> None:
        for overlap in self.overlaps:
            overlap.check(gradients)
        program, watches = self.program, [entry for entry in self.watches if entry[1].is_wanted]
        hooks = {at: partial(watch.pass_on, gradients[at]) for at, watch, _ in watches}
        is_partial = any(gradients[other] is not None for *_, others in watches for other in others)
        used = {at for at, gradient in enumerate(gradients) if gradient is not None}
        is_next = self.saved is None and used <= self.unused  # eager has freed only what the earlier ones needed
        self.unused -= used | {at for at, _, others in self.watches if others & used}
        if need := unusual_need(gradients) or (is_partial and _WATCHED) or (is_next and _ONE_BY_ONE):
            if self.rerun is None:
                raise refusal(need)
            found, self.steady = self.rerun.gradients(gradients, need, hooks), []
            self.running = ([found[gradient.source] for gradient in bucket.gradients] for bucket in program.buckets)
            private.after_backward(self.stop)
            return
        if self.saved is None:
            raise AutogradError(
                "Trying to backward through a planned model a second time, after its saved values were freed. "
                "Pass retain_graph=True to the first backward."
            )
        if self.output_versions != [private.version(self.saved[at]) for at in program.shared_saved]:
            raise AutogradError(
                "An output that backward needs has been modified by an inplace operation. Clone it before changing it."
            )
        gradients = tuple(hooks[at](dy) if at in hooks and dy is not None else dy for at, dy in enumerate(gradients))
        saved = self.saved
        if private.graph_is_retained():
            saved, kept = list(saved), list(saved)
            for at, value in enumerate(program.saved):
                if self.block is not None and private.storage_key(saved[at]) == private.storage_key(self.block):
                    kept[at] = runtime.copy(saved[at], value.whole.layout)  # backward reuses its place in the arena
                elif at in program.overwritten_saved:
                    saved[at] = runtime.copy(saved[at], value.whole.layout)
            self.saved = kept
        else:
            self.saved = None
        given = {
            at: runtime.conform(gradient, value.whole.layout)
            for at, (gradient, value) in enumerate(zip(gradients, program.graph.tangents, strict=True))
            if gradient is not None and value is not None
        }
        if self.block is None:
            self.block = _block_for(program, self.arena)
        self.steady = program.steady_sources(frozenset(given))
        self.running = program.backward(frozenset(given))(self.inputs, self.block, saved, list(given.values()))
        private.after_backward(self.stop)

    def advance(self, bucket: int) -> list[Any]:
        assert self.running is not None
        try:
            for source in self.steady[bucket] if self.steady else ():
                if private.version(self.inputs[source]) != self.versions[source]:
                    raise AutogradError(
                        f"A weight, buffer or input of shape {list(self.inputs[source].shape)} that backward needs "
                        "has been modified by an inplace operation since forward. Change it after backward."
                    )
            with private.without_autocast():
                if library_flags() == self.flags:
                    return next(self.running)
                with with_library_flags(self.flags):  # the workspaces were measured with forward's
                    return next(self.running)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self.running = None
        if self.block is not None:
            self.arena.give_back(self.block)
            self.block = None
        if self.saved is None:
            self.inputs, self.overlaps, on_end, self.on_end = {}, [], self.on_end, None
            if on_end:
                on_end()


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: _Pending, bucket: int, later: Tensor | None, *leaves: Tensor) -> Tensor:
        ctx.work, ctx.bucket = work, bucket
        return torch.empty(0, device=work.program.graph.device)

    @staticmethod
    def backward(ctx: Any, baton: Tensor) -> tuple[Any, ...]:
        ready = ctx.work.advance(ctx.bucket)
        result = (None, None, baton if ctx.needs_input_grad[2] else None, *ready)
        ready.clear()
        return result


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: _Pending, outputs: list[Tensor], first_link: Tensor) -> tuple[Tensor, ...]:
        ctx.work = work
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, work.program.graph.tangents, strict=True)
        ctx.mark_non_differentiable(*(output for output, tangent in pairs if tangent is None))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        ctx.work.start(gradients)
        return None, None, torch.empty(0, device=ctx.work.program.graph.device)


class _Gate(torch.autograd.Function):
    """Stands after the outputs that feed no other, with an edge to each that does, for `autograd.grad` to follow."""

    @staticmethod
    def forward(ctx: Any, work: _Pending, link: Any, last: list[int], *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.work, ctx.link, ctx.last, ctx.count = work, link, last, len(outputs)
        ctx.set_materialize_grads(False)
        return tuple(outputs[at].detach() for at in last)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        given = dict(zip(ctx.last, gradients, strict=True))
        incoming = [given.get(at) for at in range(ctx.count)]
        if not private_autograd.will_run(ctx.link):  # only gradients of outputs are asked for
            if ctx.work.rerun is None:
                raise refusal(_BETWEEN)
            found = ctx.work.rerun.between(incoming, [at for at, *_ in ctx.work.watches], _BETWEEN)
            incoming = [found.get(at) for at in range(ctx.count)]
        return None, None, None, *incoming


def _copy(tensor: Tensor) -> Tensor:
    layout = Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)
    return tensor.clone() if tensor.is_contiguous() else runtime.copy(tensor, layout)


def _block_for(program: Program, arena: Arena) -> Tensor | None:
    if not program.arena_bytes:
        arena.clear()
        return None
    return arena.take(program.arena_bytes, program.graph.device)


def run_step(
    program: Program, inputs: list[Any], arena: Arena, rerun: Rerun | None = None,
    feeds: Mapping[int, frozenset[int]] = {}, on_end: Callable[[], None] | None = None,
) -> list[Tensor]:  # fmt: skip
    """Run forward, and return outputs whose backward runs the rest of the schedule. `feeds` are the trace's.

    `on_end` is called once backward has freed the saved values.
    """
    block = _block_for(program, arena)
    with torch.no_grad(), private.without_autocast():
        outputs, saved = program.forward(inputs, block)
        # New tensor objects on the same memory: a saved one with a grad_fn would close a reference cycle.
        outputs = [output.detach() for output in outputs]
    if not program.graph.gradients:
        if block is not None:
            arena.give_back(block)
        return outputs
    work, link = _Pending(program, inputs, saved, arena, block), None
    work.rerun, work.on_end = rerun, on_end
    for number, bucket in reversed(list(enumerate(program.buckets))):
        link = _Link.apply(work, number, link, *(inputs[gradient.source] for gradient in bucket.gradients))
    assert link is not None
    outputs = list(_Head.apply(work, outputs, link))
    work.watches = [(at, Watch(outputs[at]), others) for at, others in feeds.items()]
    if last := sorted(frozenset().union(*feeds.values()).difference(feeds)):
        for at, output in zip(last, _Gate.apply(work, link.grad_fn, last, *outputs), strict=True):
            outputs[at] = output
    work.overlaps = [Overlap(outputs, pair) for pair in program.overlapping]
    return outputs
