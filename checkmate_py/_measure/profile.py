"""Measures each variant's time and workspace on its device, one op at a time."""

import contextlib
import hashlib
import inspect
import logging
import math
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba.core import event

from .. import _kernels, _rewrites, _variants
from .._core import disk_cache
from .._core.errors import CannotTrace
from .._core.version import __version__
from .._execute.codegen import standalone
from .._graph import Graph, GraphVariant, Layout, Node, Ref, Value, map_leaves, runtime
from .._rewrites.fusion.kernels import first_calls
from .._rewrites.slicing import slice_bytes
from .._torch import private
from .._torch.allocator import highest
from .._torch.device import hardware, is_out_of_memory
from .._torch.ops import product_kind
from .measurements import Measurement, StoredMeasurements
from .samples import Samples, usual_variant
from .stopwatch import Stopwatch
from .worst_cases import worst_cases

log = logging.getLogger("checkmate_py")

CLEAR_WIN = 0.05  # a variant must win by this share to count as faster than eager's. Less than that is noise

_STEADY_S = 1e-3  # a shorter time says little about the machine's speed
# Beside these times, it hardly counts that a library is set up, or a product's kernel for one shape.
_LONG_S, _LONG_PRODUCT_S = 0.1, 6e-3

# Profiles taken side by side would spoil each other, and they borrow the global generator.
one_at_a_time = threading.RLock()

_has_started: set[Any] = set()  # the functions that have run in this process

_Outcome = Measurement | Exception | None


class CannotMeasure(CannotTrace):
    """An op that the graph cannot do without raises, also on real activations."""


class Profiler:
    """The measurements of one step at one shape, with any rewrites. `arguments` are the graph's inputs.

    A variant that is sure to need more than `room_bytes` is not run. `identity` names the step in the disk cache, which
    is used if it `remembers`.
    """

    def __init__(self, device: torch.device, arguments: Sequence[Any], identity: str) -> None:
        self._hardware = hardware(device)
        self._stored = StoredMeasurements(disk_cache.digest(machine(device), identity))
        self.rounding = self._hardware.rounding()
        self.real_layouts: dict[Value, Layout] = {}
        self._samples = Samples(arguments, self.real_layouts)
        self._known: dict[str, Measurement | None] = {}
        self._keys: dict[int, tuple[GraphVariant, str]] = {}
        self._has_run: set[str] = set()
        self._errors: dict[str, Exception] = {}
        self._unmade: set[Value] = set()  # by optional nodes that were left out
        self.room_bytes, self.remembers = math.inf, True
        self._stopwatch = Stopwatch(device)

    def key(self, variant: GraphVariant) -> str:
        if id(variant) not in self._keys:
            self._keys[id(variant)] = variant, disk_cache.digest(signature(variant))
        return self._keys[id(variant)][1]

    def measure(
        self, graph: Graph, node: Node, variants: list[GraphVariant], timed: bool = True
    ) -> list[Measurement | None]:
        """None for a variant that raises, does not fit, or needs such a one. Go through the nodes in order.

        Untimed, it checks a schedule, which does not hold if even the usual variant of an op raises.
        """
        tried = [v for v in variants if least_bytes(v) <= self.room_bytes and self._unmade.isdisjoint(v.inputs)]
        found = dict(zip(map(id, tried), self._measure(graph, node, tried, timed), strict=True))
        if node.optional and any(found.values()):
            self._unmade.difference_update(node.variants[0].outputs)
        elif node.optional:
            made = {value for other in graph.nodes if not other.optional for value in other.variants[0].outputs}
            self._unmade.update(set(node.variants[0].outputs) - made)
        elif timed and self._errors and (error := self._errors.get(self.key(usual_variant(node)))):
            why = f"{node.name}{f' in {node.module}' if node.module else ''} fails on these inputs: {_headline(error)}"
            raise CannotMeasure(f"Cannot measure the step, as {why}. Check that it runs in eager.", why) from error
        return [found.get(id(variant)) for variant in variants]

    def _measure(self, graph: Graph, node: Node, variants: list[GraphVariant], timed: bool) -> list[Measurement | None]:
        keys = [self.key(variant) for variant in variants]
        missing = {key: variant for key, variant in zip(keys, variants, strict=True) if not self._look_up(key, timed)}
        if missing:
            new = list(missing.values())
            measured = self._beside_known(graph, node, new, variants) if timed else self._run(graph, node, new)
            self._known.update(zip(missing, measured, strict=True))
            self._has_run.update(missing)
            if self.remembers and (timed or not self._hardware.is_asynchronous):
                self._stored.add({key: self._known[key] for key in missing})
        if self._hardware.is_asynchronous:
            self._rehearse(graph, node, dict(zip(keys, variants, strict=True)))
        measurements = [self._known[key] for key in keys]
        for variant, measurement in zip(variants, measurements, strict=True):
            for at, (size, dtype, kind) in measurement.surprises.items() if measurement else ():
                device = graph.device if kind == graph.device.type else torch.device(kind)
                layout = Layout.contiguous(tuple(size), getattr(torch, dtype), device)
                self.real_layouts[_tensors(variant.outputs)[int(at)]] = layout
        return measurements

    def conforms(self, variant: GraphVariant) -> bool:
        """Whether it is known to give the trace's layouts. An op from outside PyTorch need not do so always."""
        if isinstance(variant.function, private.OpOverload) and variant.function.namespace != "aten":
            return False
        found = self._known.get(self.key(variant))
        return found is not None and found.conforms

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Call `measure` inside this. What was measured is kept, also after Ctrl-C."""
        with one_at_a_time:
            try:
                yield
            finally:
                self._stored.save()
                self._release()

    def tidy(self) -> None:
        """Leave nothing cached of the blocks that timing took, for the first step's gradients to be cut from."""
        self._release()
        self._hardware.release_cached()

    def _release(self) -> None:
        self._stopwatch.release()
        self._samples.keep_for([])

    def _look_up(self, key: str, timed: bool) -> bool:
        def will_do() -> bool:
            found = self._known.get(key)
            return key in self._known and (found is None or found.time_s is not None or not timed)

        if self.remembers and not will_do() and (stored := self._stored.get(key)):
            self._known[key] = stored
            self._has_run.discard(key)
        return will_do()

    def _rehearse(self, graph: Graph, node: Node, variants: dict[str, GraphVariant]) -> None:
        """On a GPU only the time is taken from the cache.

        cuBLAS sets up a workspace, and cuDNN picks an algorithm, at a thread's first call in each process. That must
        not happen inside a step, and the algorithm need not be the one that another process picked.
        """
        cached = {key: found for key in variants if key not in self._has_run and (found := self._known[key])}
        if cached:
            for key, here in zip(cached, self._run(graph, node, [variants[key] for key in cached]), strict=True):
                self._known[key] = here and replace(here, time_s=cached[key].time_s)
            self._has_run.update(cached)

    def _beside_known(
        self, graph: Graph, node: Node, missing: list[GraphVariant], variants: list[GraphVariant]
    ) -> list[Measurement | None]:
        """A machine's speed wanders, so the fastest known variant is timed again to scale the new times by."""
        found = (self._known.get(self.key(variant)) for variant in variants)
        old_s, anchor = min(((m.time_s, at) for at, m in enumerate(found) if m and m.time_s), default=(0.0, None))
        measured = self._run(graph, node, missing if anchor is None else [*missing, variants[anchor]], timed=True)
        again = None if anchor is None else measured.pop()
        scale = old_s / again.time_s if again and again.time_s and old_s > _STEADY_S else 1
        return [m and replace(m, time_s=(m.time_s or 0) * scale) for m in measured]

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """An op from outside PyTorch may draw from any generator."""
        cpu, states = hardware(torch.device("cpu")), (random.getstate(), np.random.get_state())
        try:
            with torch.no_grad(), private.without_autocast(), cpu.generator_kept(), self._hardware.generator_kept():
                yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])

    def _run(
        self, graph: Graph, node: Node, variants: list[GraphVariant], timed: bool = False
    ) -> list[Measurement | None]:
        if not _tensors(variants[0].outputs) and not graph.written.intersection(v.source for v in variants[0].reads):
            return [Measurement(time_s=0.0) for _ in variants]  # a check, which made-up data would fail
        with self._undisturbed():
            found = self._run_on_samples(graph, node, variants, timed)
            for at in (at for at, measurement in enumerate(found) if measurement is None):
                self.tidy()  # the other variants' inputs, or cached blocks of the wrong size, may have been in its way
                (found[at],) = self._run_on_samples(graph, node, [variants[at]], timed)
        for variant, result in zip(variants, found, strict=True):
            if result is None:
                log.warning("The variant %s of %s does not fit in memory, and is left out.", variant.name, node.name)
            elif isinstance(result, Exception):
                self._errors[self.key(variant)] = result
                if node.optional or variant is not usual_variant(node):
                    log.warning("The variant %s of %s is left out: %s.", variant.name, node.name, _headline(result))
        return [result if isinstance(result, Measurement) else None for result in found]

    def _run_on_samples(self, graph: Graph, node: Node, variants: list[GraphVariant], timed: bool) -> list[_Outcome]:
        """Real activations are dear. They are made only if eager's variant fails too: noise has no Cholesky factor."""
        found = self._run_on(graph, node, variants, timed, all_real=False)
        if not any(isinstance(result, Exception) for result in found):
            return found
        (usual,) = self._run_on(graph, node, [usual_variant(node)], timed, all_real=False)
        return self._run_on(graph, node, variants, timed, all_real=True) if isinstance(usual, Exception) else found

    def _run_on(
        self, graph: Graph, node: Node, variants: list[GraphVariant], timed: bool, all_real: bool
    ) -> list[_Outcome]:
        self._samples.keep_for(variants)
        self._hardware.before_first_use(*(variant.function for variant in variants))
        found: list[Any] = [None] * len(variants)
        steps: dict[int, Callable[[], object]] = {}
        known = None

        def fail(at: int, error: Exception) -> None:
            found[at] = None if is_out_of_memory(error) else error.with_traceback(None)  # which holds the tensors

        def timed_step(at: int, step: Callable[[], object]) -> None:
            try:
                step()
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                fail(at, error)

        for at, variant in enumerate(variants):
            try:
                known = self._samples.computed(graph, node, variants, all_real) if known is None else known
                operands = self._samples.operands(graph, variant, known)
                found[at] = self._at_worst(graph, variant, known)
                steps[at] = partial(timed_step, at, partial(standalone(variant), *operands))
            except Exception as error:
                fail(at, error)
        times: Mapping[int, float | None] = dict.fromkeys(steps)
        if timed:
            first_s = {at: found[at].time_s for at in steps if found[at].time_s}
            touched_bytes = sum(value.nbytes for value in (*variants[0].reads, *variants[0].outputs))
            times = self._stopwatch.times_s(steps, touched_bytes, first_s)
        for at in (at for at in steps if isinstance(found[at], Measurement)):
            found[at] = replace(found[at], time_s=times[at]) if at in times else None
        return found

    def _at_worst(self, graph: Graph, variant: GraphVariant, known: dict[Value, torch.Tensor]) -> Measurement:
        def on(values: dict[Value, torch.Tensor]) -> Measurement:
            return self._memory(variant, self._samples.operands(graph, variant, values), bool(graph.gradients))

        found = on(known)
        for case in worst_cases(variant, known):
            try:
                other = on(known | case)
            except Exception as error:  # then no step can bring these values
                if is_out_of_memory(error):
                    raise
                continue
            peak, padded = max(found.peak_bytes, other.peak_bytes), max(found.padded_bytes, other.padded_bytes)
            found = replace(found, peak_bytes=peak, padded_bytes=padded)
        return found

    def _memory(self, variant: GraphVariant, operands: tuple[Any, ...], has_backward: bool) -> Measurement:
        """The run that shows the workspace gives a time too, unless it may have done more than later ones will."""
        surprises, fixed, taken_s = {}, [], []

        def conform(tensor: torch.Tensor | None, layout: Layout) -> torch.Tensor | None:
            result = runtime.conform(tensor, layout)
            fixed.append(result is not tensor)
            return result

        step = standalone(variant, conform=conform)

        def run() -> None:
            start = time.perf_counter()
            made = step(*operands)
            taken_s.append(time.perf_counter() - start)
            for at, (value, real) in enumerate(zip(_tensors(variant.outputs), made, strict=True)):
                if real is not None and not runtime.is_like(real, value.whole.layout):
                    surprises[str(at)] = [list(real.shape), str(real.dtype).removeprefix("torch."), real.device.type]

        def requests() -> list[int]:
            self._hardware.before_first_use(variant.function, (variant.function, variant.name))
            return self._hardware.requests(run, self.rounding)

        calls = first_calls()
        with event.install_recorder("numba:compiler_lock") as compiling:
            seen = [requests()]
        if has_backward and self._hardware.is_asynchronous:
            seen.append(self._hardware.on_backward_thread(requests))
        least, most = (
            max(highest(each, count) for each in seen) for count in (self.rounding.least, self.rounding.most)
        )
        has_compiled = compiling.buffer or first_calls() > calls
        is_usual = not (self._hardware.is_asynchronous or has_compiled or _may_have_started_up(variant, taken_s[0]))
        return Measurement(least, most, taken_s[0] if is_usual else None, surprises, not any(fixed))


def _may_have_started_up(variant: GraphVariant, taken_s: float) -> bool:
    """A library sets itself up at its first call. An op from outside PyTorch may compile a kernel at every shape."""
    function, is_op = variant.function, isinstance(variant.function, private.OpOverload)
    if isinstance(function, private.OpOverload) and function.namespace != "aten":
        return True
    if function not in _has_started:
        _has_started.add(function)
        return taken_s < _LONG_S
    return taken_s < _LONG_PRODUCT_S and (variant.family == "convolution" or bool(is_op and product_kind(function)))


def least_bytes(variant: GraphVariant) -> int:
    """What it is sure to hold while it runs."""
    held = {*variant.inputs, *variant.outputs} - {variant.overwrites}
    return sum(value.nbytes for value in held) + slice_bytes(variant)


def _headline(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or repr(error)


def _tensors(values: tuple[Value, ...]) -> list[Value]:
    return [value for value in values if value.layout is not None]


def signature(variant: GraphVariant) -> str:
    """All that decides what a variant costs, with its values numbered in order of appearance, on any GPU's number."""
    numbers: dict[Value, int] = {}

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            return describe(leaf.value), leaf.layout
        if isinstance(leaf, Value):
            return numbers.setdefault(leaf, len(numbers)), leaf.layout
        if callable(leaf):
            return str(leaf) if isinstance(leaf, private.OpOverload) else f"{leaf.__module__}.{leaf.__qualname__}"
        return leaf

    parts = (variant.function, variant.args, dict(variant.kwargs), variant.returns, variant.updates, variant.overwrites)
    return re.sub(r" at 0x\w+|, index=\d+", "", repr(map_leaves(parts, describe)))


def machine(device: torch.device) -> list[Any]:
    """All that a measurement depends on, beside the variant."""
    return [hardware(device).name(), hardware(device).settings(), torch.get_num_threads(), _kernels_digest()]


@cache
def _kernels_digest() -> str:
    """Measurements go stale when the code that was measured changes."""
    files = [Path(inspect.getfile(part)) for part in (runtime, Measurement, Samples, Stopwatch, Profiler, worst_cases)]
    files += [
        file for package in (_kernels, _variants, _rewrites) for file in sorted(Path(*package.__path__).rglob("*.py"))
    ]
    return hashlib.sha256(b"".join([__version__.encode(), *(file.read_bytes() for file in files)])).hexdigest()
