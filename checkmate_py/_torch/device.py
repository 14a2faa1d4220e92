"""Timing, memory readings and generator state, on the CPU and on CUDA."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from .._core.errors import CheckmateError
from . import private
from .allocator import Rounding, cuda_requests, highest, switch_to_expandable_segments
from .flags import kernel_flags

T = TypeVar("T")
Work = Callable[[], object]

_CONTROL_GROUP = Path("/sys/fs/cgroup")
# From benchmarks/reserved.py. The bytes are for the segments of 20 MiB and 2 MiB that are partly used.
_MARGIN_SHARE, _EXPANDABLE_MARGIN_SHARE, _MARGIN_BYTES = 0.15, 0.05, 48 * 2**20
_PAGES_BYTES = 2**30  # for an expandable segment's pages of 20 MiB that are partly used, up to one for each gap
_NEW_GAPS_SHARE = 0.08  # what one pass may add to the gaps that it finds
_CROWDED = 0.5  # of the free memory. With less in the cache, a new segment has room beside those that do not suit


class Cpu:
    is_asynchronous = False  # whether ops are queued, and backward runs on a thread of its own

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def name(self) -> str:
        processor = torch.cpu.get_capabilities()["cpu_name"]
        return f"{processor} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"

    def settings(self) -> list[Any]:
        """Whatever, beside the device's name, can change a kernel's time or workspace."""
        return [torch.__version__, *kernel_flags()]

    def cache_bytes(self) -> int:
        """Reading this much drives all else out of the processor's caches."""
        return 2**25

    def wait(self) -> None:
        """CPU ops have finished when they return."""

    def time_s(self, work: Work) -> float:
        self.wait()
        start = time.perf_counter()
        work()
        self.wait()
        return time.perf_counter() - start

    def op_time_s(self, work: Work) -> float:
        """What `work` adds to a step."""
        return self.time_s(work)

    def rounding(self) -> Rounding:
        return Rounding()

    def peak_bytes(self, work: Work) -> int:
        """The most that `work` holds beyond what was there before, as the allocator counts it."""
        return highest(self._beside_profiler(partial(self._blocks, work)))

    def requests(self, work: Work, rounding: Rounding) -> list[int]:
        """The bytes that an op asks the allocator for (+) and gives back (-), in order."""
        return self._beside_profiler(partial(self._blocks, work))

    def _blocks(self, work: Work) -> list[int]:
        return private.allocations(work, self.device.type)

    def _beside_profiler(self, measure: Callable[[], T]) -> T:
        if not private.profiler_is_on():
            return measure()
        # Profilers do not nest. A new thread takes on torch's thread count, and so its workspaces, when asked for it.
        with ThreadPoolExecutor(1, initializer=torch.get_num_threads) as other_thread:
            return other_thread.submit(measure).result()

    def on_backward_thread(self, work: Callable[[], T]) -> T:
        results = []
        with torch.enable_grad():
            start = torch.empty(0, device=self.device, requires_grad=True)
            end = start.view(0)
        end.register_hook(lambda _: results.append(work()))
        torch.autograd.grad(end, start, start.detach())
        return results[0]

    def before_first_use(self, *functions: Any) -> None:
        """Call this before running functions whose library may not be set up on this thread yet."""

    def set_up_libraries(self) -> None:
        """Have the libraries take the workspaces that they keep, so that those can be counted."""

    def release_cached(self) -> None:
        """Give the memory that the allocator keeps for later back to the system."""

    def has_fixed_segments(self) -> bool:
        """Whether the allocator cuts its blocks from segments that can neither grow nor shrink."""
        return False

    def before_other_sizes(self) -> None:
        """Call this before a pass whose tensors have other sizes than those of the last."""

    def avoid_gaps(self) -> bool:
        """Has the allocator's new segments grow and shrink, if the user has not chosen. True if that is a change."""
        return False

    def free_bytes(self) -> int:
        free = [psutil.virtual_memory().available]
        with contextlib.suppress(OSError, ValueError):  # no control group, or its limit is "max"
            limit, used = (int((_CONTROL_GROUP / f"memory.{name}").read_text()) for name in ("max", "current"))
            statistics = dict(line.split() for line in (_CONTROL_GROUP / "memory.stat").read_text().splitlines())
            free.append(limit - used + int(statistics.get("inactive_file", 0)))
        if sys.platform == "linux":
            process = psutil.Process()
            usage = process.memory_info()
            for kind, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
                if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                    free.append(limit - used)
        return max(min(free), 0)

    def capacity_bytes(self) -> int:
        """All that this process could hold on the device: what it holds, and what is free within its limits."""
        usage = psutil.Process().memory_info()
        return int(usage.rss - getattr(usage, "shared", 0)) + self.free_bytes()

    def allocated_bytes(self) -> int | None:
        """What all of this process's tensors take now, if the allocator keeps count."""
        return None

    def gap_bytes(self) -> int:
        """The free parts of fixed segments that are in use. Only a tensor that fits into one can have it."""
        return 0

    def margin_bytes(self, limit_bytes: int, gap_bytes: int = 0) -> int:
        """What to leave of a limit for memory that the allocator holds and cannot use."""
        return 0

    def generator(self) -> torch.Generator:
        return torch.default_generator

    def generator_state(self) -> torch.Tensor:
        return torch.get_rng_state()

    def set_generator_state(self, state: torch.Tensor) -> None:
        torch.set_rng_state(state)

    @contextlib.contextmanager
    def generator_kept(self) -> Iterator[None]:
        state = self.generator_state()
        try:
            yield
        finally:
            self.set_generator_state(state)


class Cuda(Cpu):
    is_asynchronous = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch.device("cuda", torch.cuda.current_device()) if device.index is None else device)
        self._is_caching = torch.cuda.get_allocator_backend() == "native"
        self._used: set[tuple[Any, ...]] = set()
        self._is_fixed: dict[str, bool] = {}
        self._settled_options: str | None = None

    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def settings(self) -> list[Any]:
        libraries = [torch.backends.cudnn.version(), str(torch.backends.cuda.preferred_blas_library())]
        return [*super().settings(), *libraries, repr(self.rounding())]

    def cache_bytes(self) -> int:
        return 2 * int(torch.cuda.get_device_properties(self.device).L2_cache_size)

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def op_time_s(self, work: Work) -> float:
        """The host launches the next op while the device runs this one, so the slower of the two counts."""
        stream = torch.cuda.current_stream(self.device)
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        first.record(stream)
        start = time.perf_counter()
        work()
        launch_s = time.perf_counter() - start
        last.record(stream)
        last.synchronize()
        return max(launch_s, first.elapsed_time(last) / 1000)

    def rounding(self) -> Rounding:
        return Rounding.of_caching_allocator() if self._is_caching else Rounding()

    def requests(self, work: Work, rounding: Rounding) -> list[int]:
        work()  # what a library sets up on a thread's first call is no workspace
        stream, caller = torch.cuda.current_stream(self.device), threading.get_ident()

        def measure() -> list[int]:
            with torch.cuda.stream(stream):
                if threading.get_ident() != caller:
                    work()
                return cuda_requests(work, self.device, rounding) if self._is_caching else self._blocks(work)

        return self._beside_profiler(measure)

    def _blocks(self, work: Work) -> list[int]:
        if self._is_caching:
            return super()._blocks(work)
        before = torch.cuda.memory_allocated(self.device)  # cudaMallocAsync tells of its peak alone
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        return [torch.cuda.max_memory_allocated(self.device) - before]

    def before_first_use(self, *functions: Any) -> None:
        """cuBLAS keeps a workspace for each thread and stream. Cut from a large cached block, it would pin it all."""
        place = threading.get_ident(), torch.cuda.current_stream(self.device).cuda_stream
        if not self._used.issuperset(uses := {(function, *place) for function in functions}):
            self._used |= uses
            self.release_cached()

    def set_up_libraries(self) -> None:
        stream = torch.cuda.current_stream(self.device)

        def multiply() -> None:
            with torch.cuda.stream(stream), torch.no_grad():
                self.before_first_use(torch.addmm)
                square = torch.zeros(16, 16, dtype=torch.float32, device=self.device)
                torch.addmm(square[0], square @ square, square)  # with a bias it goes to cuBLASLt

        if (torch.addmm, threading.get_ident(), stream.cuda_stream) not in self._used:
            with private.modes_set_aside():
                multiply()
                self.on_backward_thread(multiply)

    def release_cached(self) -> None:
        torch.cuda.empty_cache()

    def before_other_sizes(self) -> None:
        """A segment that was made for another size gets split, and one small part in use then pins all of it.

        The allocator empties its cache only once it has run out, which is too late for those.
        """
        if self.has_fixed_segments():
            cached_bytes = self._statistic("reserved_bytes") - self.allocated_bytes()
            if cached_bytes > _CROWDED * self.free_bytes():
                self.release_cached()

    def avoid_gaps(self) -> bool:
        if not self.has_fixed_segments() or self._settled_options == private.allocator_options():
            return False
        is_changed = switch_to_expandable_segments(self.device)
        self._settled_options = private.allocator_options()
        return is_changed

    def has_fixed_segments(self) -> bool:
        """Asking takes a snapshot of all the blocks, so it is done again only if the options change."""
        if (options := private.allocator_options()) not in self._is_fixed:
            self._is_fixed = {options: self.rounding().slack > 0}
        return self._is_fixed[options]

    def free_bytes(self) -> int:
        return max(self.capacity_bytes() - self.allocated_bytes(), 0)

    def capacity_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self.device)
        share = torch.cuda.get_per_process_memory_fraction(self.device)
        return min(free + self._statistic("reserved_bytes"), int(share * total))

    def allocated_bytes(self) -> int:
        return self._statistic("allocated_bytes")

    def _statistic(self, name: str) -> int:
        """`memory_allocated` and its like flatten and sort all the statistics first, which takes many times as long."""
        statistics = torch.cuda.memory_stats_as_nested_dict(self.device)
        return int(statistics[name]["all"]["current"]) if statistics else 0

    def gap_bytes(self) -> int:
        return self._statistic("inactive_split_bytes") if self.has_fixed_segments() else 0

    def margin_bytes(self, limit_bytes: int, gap_bytes: int = 0) -> int:
        if not self.has_fixed_segments():
            return expandable_margin_bytes(limit_bytes)
        return int(max(_MARGIN_SHARE * limit_bytes, gap_bytes + _NEW_GAPS_SHARE * limit_bytes)) + _MARGIN_BYTES

    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.device.index]

    def generator_state(self) -> torch.Tensor:
        return torch.cuda.get_rng_state(self.device)

    def set_generator_state(self, state: torch.Tensor) -> None:
        torch.cuda.set_rng_state(state, self.device)


def expandable_margin_bytes(limit_bytes: int) -> int:
    pages_bytes = min(_MARGIN_SHARE * limit_bytes, _PAGES_BYTES)
    return int(max(_EXPANDABLE_MARGIN_SHARE * limit_bytes, pages_bytes)) + _MARGIN_BYTES


@cache
def hardware(device: torch.device) -> Cpu:
    if device.type not in ("cpu", "cuda"):
        raise CheckmateError(f"The model is on the device {device}. Move it to the CPU or to a CUDA device.")
    return Cuda(device) if device.type == "cuda" else Cpu(device)


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    cpu_refused = isinstance(error, RuntimeError) and ("allocate memory" in text or "bad_alloc" in text)
    return cpu_refused or isinstance(error, torch.OutOfMemoryError | MemoryError)
