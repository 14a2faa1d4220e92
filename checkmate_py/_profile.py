"""Measures each call's time and workspace on its device, one op at a time, on made-up tensors."""

import contextlib
import hashlib
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch

from . import _cache
from . import _torch_private as private
from ._device import backend, is_out_of_memory
from ._errors import CheckmateError
from ._execute.codegen import standalone
from ._graph import Call, Layout, Node, Ref, Value, map_leaves

log = logging.getLogger("checkmate_py")

CLEAR_WIN = 0.05  # a variant must win by this share to count as faster than eager's. Less than that is noise

_MOST_REPEATS = 5
_LEAST_REPEATS = 2
_ENOUGH_S = 0.06
_CLOSE, _CLOSE_REPEATS = 1.35, 3  # calls this near the best are told apart by more runs
_STEADY_S = 1e-3  # a shorter time says little about the machine's speed
_CACHE_BYTES = 2**25
_NOISE_BLOCK = 65_521


@dataclass(frozen=True)
class Measurement:
    """`peak_bytes` includes the outputs. `surprises` has the shape and dtype of outputs that the trace got wrong."""

    peak_bytes: int
    time_s: float
    surprises: dict[str, list[Any]] = field(default_factory=dict)


class Profiler:
    """With `timed` off, calls that are not in the cache are run once, for their memory alone."""

    def __init__(self, device: torch.device, timed: bool = True) -> None:
        self._backend, self._timed = backend(device), timed
        self._context = machine(device)
        self._kinds = ["profiles"] if timed else ["profiles", "workspaces"]
        self._known: dict[str, Measurement | None] = {}
        self._generator = torch.Generator().manual_seed(0)
        self.real_layouts: dict[Value, Layout] = {}

    def key(self, call: Call) -> str:
        return _cache.digest(self._context, signature(call))

    def measure(self, node: Node, calls: list[Call]) -> list[Measurement | None]:
        """None for a call that does not fit in the device's memory. Go through the nodes in order."""
        keys = [self.key(call) for call in calls]
        for key in keys:
            for kind in self._kinds:
                if key not in self._known and (data := _cache.read(kind, key)) is not None:
                    self._known[key] = Measurement(**data)
        missing = {key: call for key, call in zip(keys, calls, strict=True) if key not in self._known}
        if missing:
            self._known.update(zip(missing, self._beside_known(node, calls, list(missing.values())), strict=True))
            for key in missing:
                if (found := self._known[key]) is not None:
                    _cache.write(self._kinds[-1], key, asdict(found))
        measurements = [self._known[key] for key in keys]
        for call, measurement in zip(calls, measurements, strict=True):
            for at, (size, dtype) in measurement.surprises.items() if measurement else ():
                value = _tensors(call.outputs)[int(at)]
                device = value.whole.layout.device
                self.real_layouts[value] = Layout.contiguous(tuple(size), getattr(torch, dtype), device)
        return measurements

    def _beside_known(self, node: Node, calls: list[Call], missing: list[Call]) -> list[Measurement | None]:
        """A machine's speed wanders, so the fastest known call is timed again to scale the new times by."""
        known = [(found.time_s, at) for at, call in enumerate(calls) if (found := self._known.get(self.key(call)))]
        old_s, anchor = min(known) if known and self._timed else (0.0, None)
        with self._undisturbed():
            measured = self._run(node, missing if anchor is None else [*missing, calls[anchor]])
        again = None if anchor is None else measured.pop()
        scale = old_s / again.time_s if again and again.time_s and old_s > _STEADY_S else 1
        return [m and replace(m, time_s=m.time_s * scale) for m in measured]

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        cpu = backend(torch.device("cpu"))
        with torch.no_grad(), private.without_autocast(), cpu.generator_kept(), self._backend.generator_kept():
            yield

    def _run(self, node: Node, calls: list[Call]) -> list[Measurement | None]:
        if not _tensors(calls[0].outputs) and not any(value.source is not None for value in calls[0].reads):
            return [Measurement(0, 0.0) for _ in calls]  # a check, which made-up data would fail
        failure = None
        for integer in (0, 1):  # zero is a valid index, and one is a valid divisor
            try:
                return self._run_on(calls, cache(partial(self._make_up, integer=integer)))
            except (RuntimeError, IndexError, ValueError) as error:
                failure = failure or error
        where = f" in {node.module}" if node.module else ""
        raise CheckmateError(
            f"Cannot measure {node.name}{where} on made-up inputs: {str(failure).partition(chr(10))[0]}. "
            "Call optimize on a submodule that does not hold this op."
        ) from failure

    def _run_on(self, calls: list[Call], tensor_for: Callable[[Value], torch.Tensor]) -> list[Measurement | None]:
        steps, memory = {}, {}
        for at, call in enumerate(calls):
            try:
                sources = {value.source: tensor_for(value) for value in call.reads if value.source is not None}
                step = partial(standalone(call), sources, [tensor_for(value) for value in _tensors(call.inputs)])
                steps[at], memory[at] = step, self._memory(call, step)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                log.warning("The variant %s of %s does not fit in memory, and is left out.", call.name, call.function)
        times = (
            self._times(steps, sum(v.nbytes for v in (*calls[0].reads, *calls[0].outputs)))
            if self._timed
            else dict.fromkeys(steps, 0.0)
        )
        return [
            Measurement(memory[at][0], times[at], memory[at][1]) if at in steps else None for at in range(len(calls))
        ]

    def _memory(self, call: Call, step: Callable[[], list[Any]]) -> tuple[int, dict[str, list[Any]]]:
        surprises = {}

        def run() -> None:
            for at, (value, real) in enumerate(zip(_tensors(call.outputs), step(), strict=True)):
                expected = value.whole.layout
                if real is not None and (real.shape, real.dtype) != (expected.size, expected.dtype):
                    surprises[str(at)] = [list(real.shape), str(real.dtype).removeprefix("torch.")]

        if self._backend.device.type == "cuda":
            step()  # the first call searches for an algorithm and sets up the libraries' handles
        return self._backend.peak_bytes(run), surprises

    def _times(self, steps: dict[int, Any], touched_bytes: int) -> dict[int, float]:
        """The least of several runs, interleaved so that a slow spell hits all of an op's variants alike."""
        times: dict[int, list[float]] = {at: [] for at in steps}
        for repeat in range(_MOST_REPEATS):
            best = min((min(seen) for seen in times.values() if seen), default=0.0)
            close = [at for at, seen in times.items() if not seen or min(seen) <= _CLOSE * best]
            for at, seen in times.items():
                wanted = 1 if at not in close else _CLOSE_REPEATS if len(close) > 1 else _LEAST_REPEATS
                if repeat < wanted or sum(seen) < _ENOUGH_S:
                    if touched_bytes >= _CACHE_BYTES // 4:
                        self._evictor.sum()
                    seen.append(self._backend.time_s(steps[at]))
        return {at: min(seen) for at, seen in times.items()}

    @cached_property
    def _evictor(self) -> torch.Tensor:
        """Reading it empties the caches. In a real step, an op this large does not find its tensors there."""
        return torch.zeros(_CACHE_BYTES // 4, dtype=torch.float32, device=self._backend.device)

    def _make_up(self, value: Value, integer: int) -> torch.Tensor:
        """Floats lie inside (0, 1), where probabilities, logarithms and roots are all defined."""
        layout = self.real_layouts.get(value, value.whole.layout)
        flat = torch.empty(layout.nbytes // layout.dtype.itemsize, dtype=layout.dtype, device=layout.device)
        if layout.dtype.is_floating_point or layout.dtype.is_complex or layout.dtype == torch.bool:
            noise = torch.rand(min(len(flat), _NOISE_BLOCK) or 1, generator=self._generator, device="cpu") * 0.8 + 0.1
            block = (noise > 0.5 if layout.dtype == torch.bool else noise).to(layout.device, layout.dtype)
            whole = len(flat) - len(flat) % len(block)
            flat[:whole].view(-1, len(block)).copy_(block)
            flat[whole:].copy_(block[: len(flat) - whole])
        else:
            flat.fill_(integer)
        return flat.as_strided(layout.size, layout.stride)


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
    files += [package / "_runtime.py", package / "_version.py"]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
