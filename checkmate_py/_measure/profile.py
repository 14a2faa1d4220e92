"""Measures each variant's time and workspace on its device, one op at a time."""

import contextlib
import hashlib
import inspect
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from .. import _rewrites, _variants
from .._core import disk_cache
from .._core.errors import CheckmateError
from .._core.version import __version__
from .._execute.codegen import standalone
from .._graph import Graph, GraphVariant, Layout, Node, Ref, Value, map_leaves, runtime
from .._torch import private
from .._torch.allocator import highest
from .._torch.device import hardware, is_out_of_memory
from .samples import Samples
from .stopwatch import Stopwatch

log = logging.getLogger("checkmate_py")

CLEAR_WIN = 0.05  # a variant must win by this share to count as faster than eager's. Less than that is noise

_STEADY_S = 1e-3  # a shorter time says little about the machine's speed


@dataclass(frozen=True)
class Measurement:
    """`peak_bytes` includes the outputs, and `padded_bytes` also the most that the allocator can add to each block.

    `surprises` has the shape, dtype and device type of outputs that the trace got wrong. `conforms` says that the
    others came with the strides and storage of the trace.
    """

    peak_bytes: int = 0
    padded_bytes: int = 0
    time_s: float | None = None
    surprises: dict[str, list[Any]] = field(default_factory=dict)
    conforms: bool = True


class Profiler:
    """The measurements of one step at one shape, with any rewrites. `arguments` are the graph's inputs."""

    def __init__(self, device: torch.device, arguments: Sequence[Any]) -> None:
        self._hardware, self._context = hardware(device), machine(device)
        self.rounding = self._hardware.rounding()
        self.real_layouts: dict[Value, Layout] = {}
        self._samples = Samples(arguments, self.real_layouts)
        self._known: dict[str, Measurement | None] = {}
        self._keys: dict[int, tuple[GraphVariant, str]] = {}
        self._has_run: set[str] = set()
        self._stopwatch = Stopwatch(device)

    def key(self, variant: GraphVariant) -> str:
        if id(variant) not in self._keys:
            self._keys[id(variant)] = variant, disk_cache.digest(self._context, signature(variant))
        return self._keys[id(variant)][1]

    def measure(
        self, graph: Graph, node: Node, variants: list[GraphVariant], timed: bool = True
    ) -> list[Measurement | None]:
        """None for a variant that does not fit in the device's memory. Go through the nodes in order."""
        keys = [self.key(variant) for variant in variants]
        missing = {key: variant for key, variant in zip(keys, variants, strict=True) if not self._look_up(key, timed)}
        if missing:
            new = list(missing.values())
            measured = self._beside_known(graph, node, new, variants) if timed else self._run(graph, node, new)
            self._known.update(zip(missing, measured, strict=True))
            self._has_run.update(missing)
            for key in missing if timed or not self._hardware.is_asynchronous else ():
                if (found := self._known[key]) is not None:
                    disk_cache.write("profiles" if timed else "workspaces", key, asdict(found))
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

    def tidy(self) -> None:
        """Leave nothing cached of the blocks that timing took, for the first step's gradients to be cut from."""
        self._stopwatch.release()
        self._hardware.release_cached()

    def _look_up(self, key: str, timed: bool) -> bool:
        def will_do() -> bool:
            found = self._known.get(key)
            return key in self._known and (found is None or found.time_s is not None or not timed)

        for kind in ["profiles"] if timed else ["profiles", "workspaces"]:
            if not will_do() and (data := disk_cache.read(kind, key)) is not None:
                self._known[key] = Measurement(**data)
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
        cpu = hardware(torch.device("cpu"))
        with torch.no_grad(), private.without_autocast(), cpu.generator_kept(), self._hardware.generator_kept():
            yield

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
                if found[at] is None:
                    log.warning(
                        "The variant %s of %s does not fit in memory, and is left out.", variants[at].name, node.name
                    )
        return found

    def _run_on_samples(
        self, graph: Graph, node: Node, variants: list[GraphVariant], timed: bool
    ) -> list[Measurement | None]:
        with contextlib.suppress(RuntimeError, IndexError, ValueError):  # noise has no Cholesky factor, say
            return self._run_on(graph, node, variants, timed, all_real=False)
        try:
            return self._run_on(graph, node, variants, timed, all_real=True)
        except (RuntimeError, IndexError, ValueError) as error:
            raise CheckmateError(
                f"Cannot measure {node.name}{f' in {node.module}' if node.module else ''}, which fails on these "
                f"inputs: {str(error).partition(chr(10))[0].rstrip('.')}. Check that the step runs in eager."
            ) from error

    def _run_on(
        self, graph: Graph, node: Node, variants: list[GraphVariant], timed: bool, all_real: bool
    ) -> list[Measurement | None]:
        self._hardware.before_first_use(*(variant.function for variant in variants))
        steps, found, known = {}, {}, None
        for at, variant in enumerate(variants):
            try:
                known = self._samples.computed(graph, node, variants, all_real) if known is None else known
                operands = self._samples.operands(graph, variant, known)
                found[at] = self._memory(variant, operands, has_backward=bool(graph.gradients))
                steps[at] = partial(standalone(variant), *operands)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
        if timed:
            times = self._stopwatch.times_s(
                steps, sum(value.nbytes for value in (*variants[0].reads, *variants[0].outputs))
            )
            found = {at: replace(found[at], time_s=time_s) for at, time_s in times.items()}
        return [found.get(at) for at in range(len(variants))]

    def _memory(self, variant: GraphVariant, operands: tuple[Any, ...], has_backward: bool) -> Measurement:
        surprises, fixed = {}, []

        def conform(tensor: torch.Tensor | None, layout: Layout) -> torch.Tensor | None:
            result = runtime.conform(tensor, layout)
            fixed.append(result is not tensor)
            return result

        step = standalone(variant, conform=conform)

        def run() -> None:
            for at, (value, real) in enumerate(zip(_tensors(variant.outputs), step(*operands), strict=True)):
                if real is not None and not runtime.is_like(real, value.whole.layout):
                    surprises[str(at)] = [list(real.shape), str(real.dtype).removeprefix("torch."), real.device.type]

        def requests() -> list[int]:
            self._hardware.before_first_use(variant.function, (variant.function, variant.name))
            return self._hardware.requests(run, self.rounding)

        seen = [requests()]
        if has_backward and self._hardware.is_asynchronous:
            seen.append(self._hardware.on_backward_thread(requests))
        least, most = (
            max(highest(each, count) for each in seen) for count in (self.rounding.least, self.rounding.most)
        )
        return Measurement(least, most, None, surprises, not any(fixed))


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
    files = [Path(inspect.getfile(part)) for part in (runtime, Samples, Stopwatch, Profiler)]
    files += [file for package in (_variants, _rewrites) for file in sorted(Path(*package.__path__).glob("*.py"))]
    return hashlib.sha256(b"".join([__version__.encode(), *(file.read_bytes() for file in files)])).hexdigest()
