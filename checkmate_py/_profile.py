"""Measures each call's time and workspace on its device, one op at a time."""

import contextlib
import hashlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from . import _cache
from . import _runtime as runtime
from . import _torch_private as private
from ._allocator import highest
from ._device import backend, is_out_of_memory
from ._errors import CheckmateError
from ._execute.codegen import standalone
from ._graph import Call, Graph, Layout, Node, Ref, Value, map_leaves
from ._samples import Samples
from ._stopwatch import Stopwatch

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
    """The measurements of one step at one shape, in any of its forms. `arguments` are the graph's inputs."""

    def __init__(self, device: torch.device, arguments: Sequence[Any]) -> None:
        self._backend, self._context = backend(device), machine(device)
        self.rounding = self._backend.rounding()
        self.real_layouts: dict[Value, Layout] = {}
        self._samples = Samples(arguments, self.real_layouts)
        self._known: dict[str, Measurement | None] = {}
        self._keys: dict[int, tuple[Call, str]] = {}
        self._has_run: set[str] = set()
        self._stopwatch = Stopwatch(device)

    def key(self, call: Call) -> str:
        if id(call) not in self._keys:
            self._keys[id(call)] = call, _cache.digest(self._context, signature(call))
        return self._keys[id(call)][1]

    def measure(self, graph: Graph, node: Node, calls: list[Call], timed: bool = True) -> list[Measurement | None]:
        """None for a call that does not fit in the device's memory. Go through the nodes in order."""
        keys = [self.key(call) for call in calls]
        missing = {key: call for key, call in zip(keys, calls, strict=True) if not self._look_up(key, timed)}
        if missing:
            new = list(missing.values())
            measured = self._beside_known(graph, node, new, calls) if timed else self._run(graph, node, new)
            self._known.update(zip(missing, measured, strict=True))
            self._has_run.update(missing)
            for key in missing if timed or not self._backend.is_asynchronous else ():
                if (found := self._known[key]) is not None:
                    _cache.write("profiles" if timed else "workspaces", key, asdict(found))
        if self._backend.is_asynchronous:
            self._rehearse(graph, node, dict(zip(keys, calls, strict=True)))
        measurements = [self._known[key] for key in keys]
        for call, measurement in zip(calls, measurements, strict=True):
            for at, (size, dtype, kind) in measurement.surprises.items() if measurement else ():
                device = graph.device if kind == graph.device.type else torch.device(kind)
                layout = Layout.contiguous(tuple(size), getattr(torch, dtype), device)
                self.real_layouts[_tensors(call.outputs)[int(at)]] = layout
        return measurements

    def conforms(self, call: Call) -> bool:
        """Whether the call is known to give the trace's layouts. An op from outside PyTorch need not do so always."""
        if isinstance(call.function, private.OpOverload) and call.function.namespace != "aten":
            return False
        found = self._known.get(self.key(call))
        return found is not None and found.conforms

    def tidy(self) -> None:
        """Leave nothing cached of the blocks that timing took, for the first step's gradients to be cut from."""
        self._stopwatch.release()
        self._backend.release_cached()

    def _look_up(self, key: str, timed: bool) -> bool:
        def will_do() -> bool:
            found = self._known.get(key)
            return key in self._known and (found is None or found.time_s is not None or not timed)

        for kind in ["profiles"] if timed else ["profiles", "workspaces"]:
            if not will_do() and (data := _cache.read(kind, key)) is not None:
                self._known[key] = Measurement(**data)
                self._has_run.discard(key)
        return will_do()

    def _rehearse(self, graph: Graph, node: Node, calls: dict[str, Call]) -> None:
        """On a GPU only the time is taken from the cache.

        cuBLAS sets up a workspace, and cuDNN picks an algorithm, at a thread's first call in each process. That must
        not happen inside a step, and the algorithm need not be the one that another process picked.
        """
        cached = {key: found for key in calls if key not in self._has_run and (found := self._known[key])}
        if cached:
            for key, here in zip(cached, self._run(graph, node, [calls[key] for key in cached]), strict=True):
                self._known[key] = here and replace(here, time_s=cached[key].time_s)
            self._has_run.update(cached)

    def _beside_known(
        self, graph: Graph, node: Node, missing: list[Call], calls: list[Call]
    ) -> list[Measurement | None]:
        """A machine's speed wanders, so the fastest known call is timed again to scale the new times by."""
        found = (self._known.get(self.key(call)) for call in calls)
        old_s, anchor = min(((m.time_s, at) for at, m in enumerate(found) if m and m.time_s), default=(0.0, None))
        measured = self._run(graph, node, missing if anchor is None else [*missing, calls[anchor]], timed=True)
        again = None if anchor is None else measured.pop()
        scale = old_s / again.time_s if again and again.time_s and old_s > _STEADY_S else 1
        return [m and replace(m, time_s=(m.time_s or 0) * scale) for m in measured]

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        cpu = backend(torch.device("cpu"))
        with torch.no_grad(), private.without_autocast(), cpu.generator_kept(), self._backend.generator_kept():
            yield

    def _run(self, graph: Graph, node: Node, calls: list[Call], timed: bool = False) -> list[Measurement | None]:
        if not _tensors(calls[0].outputs) and not graph.written.intersection(v.source for v in calls[0].reads):
            return [Measurement(time_s=0.0) for _ in calls]  # a check, which made-up data would fail
        with self._undisturbed():
            found = self._run_on_samples(graph, node, calls, timed)
            for at in (at for at, measurement in enumerate(found) if measurement is None):
                self.tidy()  # the other calls' inputs, or cached blocks of the wrong size, may have been in its way
                (found[at],) = self._run_on_samples(graph, node, [calls[at]], timed)
                if found[at] is None:
                    log.warning(
                        "The variant %s of %s does not fit in memory, and is left out.", calls[at].name, node.name
                    )
        return found

    def _run_on_samples(self, graph: Graph, node: Node, calls: list[Call], timed: bool) -> list[Measurement | None]:
        with contextlib.suppress(RuntimeError, IndexError, ValueError):  # noise has no Cholesky factor, say
            return self._run_on(graph, node, calls, timed, all_real=False)
        try:
            return self._run_on(graph, node, calls, timed, all_real=True)
        except (RuntimeError, IndexError, ValueError) as error:
            raise CheckmateError(
                f"Cannot measure {node.name}{f' in {node.module}' if node.module else ''}, which fails on these "
                f"inputs: {str(error).partition(chr(10))[0].rstrip('.')}. Check that the step runs in eager."
            ) from error

    def _run_on(
        self, graph: Graph, node: Node, calls: list[Call], timed: bool, all_real: bool
    ) -> list[Measurement | None]:
        self._backend.before_first_use(*(call.function for call in calls))
        steps, found, known = {}, {}, None
        for at, call in enumerate(calls):
            try:
                known = self._samples.computed(graph, node, calls, all_real) if known is None else known
                operands = self._samples.operands(graph, call, known)
                found[at] = self._memory(call, operands, has_backward=bool(graph.gradients))
                steps[at] = partial(standalone(call), *operands)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
        if timed:
            times = self._stopwatch.times_s(steps, sum(value.nbytes for value in (*calls[0].reads, *calls[0].outputs)))
            found = {at: replace(found[at], time_s=time_s) for at, time_s in times.items()}
        return [found.get(at) for at in range(len(calls))]

    def _memory(self, call: Call, operands: tuple[Any, ...], has_backward: bool) -> Measurement:
        surprises, fixed = {}, []

        def conform(tensor: torch.Tensor | None, layout: Layout) -> torch.Tensor | None:
            result = runtime.conform(tensor, layout)
            fixed.append(result is not tensor)
            return result

        step = standalone(call, conform=conform)

        def run() -> None:
            for at, (value, real) in enumerate(zip(_tensors(call.outputs), step(*operands), strict=True)):
                if real is not None and not runtime.is_like(real, value.whole.layout):
                    surprises[str(at)] = [list(real.shape), str(real.dtype).removeprefix("torch."), real.device.type]

        def requests() -> list[int]:
            self._backend.before_first_use(call.function, (call.function, call.name))
            return self._backend.requests(run, self.rounding)

        seen = [requests()]
        if has_backward and self._backend.is_asynchronous:
            seen.append(self._backend.on_backward_thread(requests))
        least, most = (
            max(highest(each, count) for each in seen) for count in (self.rounding.least, self.rounding.most)
        )
        return Measurement(least, most, None, surprises, not any(fixed))


def _tensors(values: tuple[Value, ...]) -> list[Value]:
    return [value for value in values if value.layout is not None]


def signature(call: Call) -> str:
    """All that decides what a call costs, with its values numbered in order of appearance, on any GPU's number."""
    numbers: dict[Value, int] = {}

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            return describe(leaf.value), leaf.layout
        if isinstance(leaf, Value):
            return numbers.setdefault(leaf, len(numbers)), leaf.layout
        if callable(leaf):
            return str(leaf) if isinstance(leaf, private.OpOverload) else f"{leaf.__module__}.{leaf.__qualname__}"
        return leaf

    parts = (call.function, call.args, dict(call.kwargs), call.returns, call.updates, call.overwrites)
    return re.sub(r" at 0x\w+|, index=\d+", "", repr(map_leaves(parts, describe)))


def machine(device: torch.device) -> list[Any]:
    """All that a measurement depends on, beside the call."""
    return [backend(device).name(), backend(device).settings(), torch.get_num_threads(), _kernels_digest()]


@cache
def _kernels_digest() -> str:
    """Measurements go stale when the code that was measured changes."""
    package = Path(__file__).parent
    files = [*sorted(package.glob("_variants/*.py")), *sorted(package.glob("_rewrites/*.py"))]
    files += [package / f"_{name}.py" for name in ("profile", "runtime", "samples", "stopwatch", "version")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
