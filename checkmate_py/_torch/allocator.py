"""What an allocator makes of a request, and a record of the requests that some work makes."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from . import private

_MIB = 2**20
_LEAST_SPLIT = _MIB  # the caching allocator leaves a smaller remainder attached to a larger block
_OVERSIZE_SLACK_MIB = 20
_OPTIONS = "PYTORCH_CUDA_ALLOC_CONF"
# The last value counts. The first tells these from what a user has set.
_SWITCHED = "expandable_segments:False,expandable_segments:True"
_SWITCHED_BACK = "expandable_segments:True,expandable_segments:False"


@dataclass(frozen=True)
class Rounding:
    """The defaults are those of an allocator that counts exactly what it is asked for.

    `divisions` has `roundup_power2_divisions` for each power of two from 1 MiB up. Requests from `oversize_bytes`
    on get a whole cached block, which can be larger by `oversize_slack`.
    """

    grain: int = 1
    slack: int = 0
    divisions: tuple[int, ...] = (0,)
    oversize_bytes: int = 0
    oversize_slack: int = 0

    @staticmethod
    def of_caching_allocator() -> "Rounding":
        settings = private.cuda_snapshot()["allocator_settings"]
        by_size = settings["roundup_power2_divisions"]
        divisions = tuple(by_size[size] for size in sorted(by_size, key=int))
        # After a switch the fixed segments stay in use, and so do the schedules that allow for them.
        if settings["expandable_segments"] and not settings[_OPTIONS].endswith(_SWITCHED):
            slack, oversize_bytes = 0, 0
        else:
            slack, oversize_bytes = _LEAST_SPLIT, max(settings["max_split_size"], 0)
        pattern = r"(?:max_non_split_rounding_mb|large_segment_size_mb)\s*:\s*(\d+)"
        slack_mib = max([_OVERSIZE_SLACK_MIB, *map(int, re.findall(pattern, settings[_OPTIONS]))])
        return Rounding(512, slack, divisions, oversize_bytes, slack_mib * _MIB)

    def least(self, nbytes: int) -> int:
        """What is counted for a request that gets a block cut to size, as most do."""
        power = nbytes.bit_length() - 1
        count = self.divisions[min(max(power - 20, 0), len(self.divisions) - 1)]
        grain = 2**power // count if count > 1 and nbytes > self.grain * count else self.grain
        return -(-nbytes // grain) * grain

    def most(self, nbytes: int) -> int:
        """The most that can be counted for it, whatever blocks are cached."""
        size = self.least(nbytes)
        if size <= _LEAST_SPLIT:
            return size
        return size + (self.oversize_slack if 0 < self.oversize_bytes <= size else self.slack)


def given_options() -> str:
    """The allocator's options without the switch, which calls for no new schedule."""
    return private.allocator_options().removesuffix(_SWITCHED).removesuffix(_SWITCHED_BACK).rstrip(", ")


def switch_to_expandable_segments(device: torch.device) -> bool:
    """For the whole process. False if the options have already said yes or no, or the device has no such segments."""
    options = private.cuda_snapshot()["allocator_settings"][_OPTIONS]
    if "expandable_segments" in options:
        return False
    others = options.rstrip(", ") + "," if options.strip() else ""
    torch.cuda.empty_cache()
    private.set_allocator_options(others + _SWITCHED)
    try:
        with torch.cuda.stream(torch.cuda.Stream(device)):  # which has no cached block
            torch.empty(1, device=device)
    except RuntimeError:  # the driver of a virtual GPU may not map memory
        private.set_allocator_options(others + _SWITCHED_BACK)
        return False
    torch.cuda.empty_cache()
    return True


def highest(changes: list[int], count: Callable[[int], int] = int) -> int:
    """The peak of bytes taken (+) and given back (-), each as `count` has it."""
    return max(accumulate((count(change) if change > 0 else -count(-change) for change in changes), initial=0))


def cuda_requests(work: Callable[[], object], device: torch.device, rounding: Rounding) -> list[int]:
    """The bytes that `work` asks for (+) and gives back (-), in order. The allocator's statistics are not reset.

    The profiler's events are this thread's alone, but give the size of whichever block happened to be cached. The
    allocator's history has the requests, but of all threads. If the user is recording that history, it is left
    alone, and the blocks stand in for the requests, which errs on the safe side.
    """
    if private.cuda_history_is_on():
        return private.allocations(work, "cuda")
    with private.cuda_history():
        blocks = private.allocations(work, "cuda")
        history = private.cuda_snapshot()["device_traces"][device.index]
    return _requests_behind(blocks, history, rounding)


def _requests_behind(blocks: list[int], history: list[dict[str, Any]], rounding: Rounding) -> list[int]:
    waiting, held, requests = [size for size in reversed(blocks) if size > 0], set[int](), []
    for entry in history:
        size = entry["size"]
        if entry["action"] == "alloc" and waiting and rounding.least(size) <= waiting[-1] <= rounding.most(size):
            waiting.pop()
            held.add(entry["addr"])
            requests.append(size)
        elif entry["action"] == "free_requested" and entry["addr"] in held:
            held.remove(entry["addr"])
            requests.append(-size)
    return blocks if waiting else requests
