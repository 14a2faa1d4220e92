"""All that differs between the CPU and CUDA: timing, memory readings and generator state."""

import contextlib
import platform
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import psutil
import torch

from . import _torch_private as private
from ._errors import CheckmateError

Work = Callable[[], object]


class Cpu:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def name(self) -> str:
        return f"{_processor()}, {torch.get_num_threads()} threads"

    def settings(self) -> list[Any]:
        """Whatever, beside the device's name, can change a kernel's time or workspace."""
        shared = [torch.__version__, torch.are_deterministic_algorithms_enabled()]
        return [*shared, torch.backends.mkldnn.enabled, torch.backends.mkldnn.matmul.fp32_precision]  # type: ignore[attr-defined]

    def wait(self) -> None:
        """CPU ops have finished when they return."""

    def time_s(self, work: Work) -> float:
        self.wait()
        start = time.perf_counter()
        work()
        self.wait()
        return time.perf_counter() - start

    def peak_bytes(self, work: Work) -> int:
        """The most that `work` holds beyond what was there before."""
        if not private.profiler_is_on():
            return max(accumulate(private.cpu_allocations(work), initial=0))
        # Profilers do not nest. A new thread takes on torch's thread count, and so its workspaces, when asked for it.
        with ThreadPoolExecutor(1, initializer=torch.get_num_threads) as other_thread:
            return other_thread.submit(self.peak_bytes, work).result()

    def block_bytes(self, nbytes: int) -> int:
        """The most that the allocator counts for a request."""
        return nbytes

    def free_bytes(self) -> int:
        free = [psutil.virtual_memory().available]
        with contextlib.suppress(OSError, ValueError):  # no control group, or its limit is "max"
            limit, used = (int(Path(f"/sys/fs/cgroup/memory.{name}").read_text()) for name in ("max", "current"))
            statistics = dict(line.split() for line in Path("/sys/fs/cgroup/memory.stat").read_text().splitlines())
            free.append(limit - used + int(statistics.get("inactive_file", 0)))
        if sys.platform == "linux":
            process = psutil.Process()
            usage = process.memory_info()
            for kind, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
                if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                    free.append(limit - used)
        return max(min(free), 0)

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
    # The caching allocator rounds requests up, and does not split a large block to leave less than 1 MiB.
    _GRAIN = 512
    _LARGE = 2**20

    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def settings(self) -> list[Any]:
        cudnn = torch.backends.cudnn
        precisions = [torch.backends.cuda.matmul.fp32_precision, cudnn.conv.fp32_precision]  # type: ignore[attr-defined]
        return [*super().settings(), cudnn.version(), cudnn.enabled, cudnn.benchmark, cudnn.deterministic, *precisions]

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def peak_bytes(self, work: Work) -> int:
        before = torch.cuda.memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        return torch.cuda.max_memory_allocated(self.device) - before

    def block_bytes(self, nbytes: int) -> int:
        return -(-nbytes // self._GRAIN) * self._GRAIN + (self._LARGE if nbytes > self._LARGE else 0)

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def generator_state(self) -> torch.Tensor:
        return torch.cuda.get_rng_state(self.device)

    def set_generator_state(self, state: torch.Tensor) -> None:
        torch.cuda.set_rng_state(state, self.device)


@cache
def backend(device: torch.device) -> Cpu:
    if device.type not in ("cpu", "cuda"):
        raise CheckmateError(f"The model is on the device {device}. Move it to the CPU or to a CUDA device.")
    return Cuda(device) if device.type == "cuda" else Cpu(device)


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    cpu_refused = isinstance(error, RuntimeError) and ("allocate memory" in text or "bad_alloc" in text)
    return cpu_refused or isinstance(error, torch.OutOfMemoryError | MemoryError)


@cache
def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return f"{line.partition(':')[2].strip()} ({torch.backends.cpu.get_cpu_capability()})"
    return platform.processor() or platform.machine()
