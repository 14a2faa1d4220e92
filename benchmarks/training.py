"""Measured memory, step time and agreement, beside eager and what else a user could do.

    python benchmarks/training.py resnet50 planned:0.4 blocks channels-last

planned:F             optimize, with F times eager's measured peak
planned               the same at the workload's usual share or, if that is less, at the peak of the leanest before it
exact:F               the same with exact=True
live:F                the same with capture="live"
fused:F               the same with fuse=True
unfused:F             the same as planned:F
live, fused, unfused  those, at the peak of the last peer before them
blocks                torch.utils.checkpoint around each block
channels-last         eager with channels-last weights
channels-last-blocks  both of those
partitioner:F         torch.compile with activation_memory_budget=F, on eager's kernels
inductor:F            the same with Inductor's fused kernels
compiled-blocks       torch.compile with Inductor, around checkpointed blocks

With no contender named, a workload is planned at its usual share, beside `blocks`. With --peers, it is planned beside
every strong peer, in no more memory than any of them. With --live, it is captured live at its usual share and at the
peak of `blocks`. With --fused, it is planned with and without fused kernels at the peak of each compiled peer. The exit
status is 1 if a planned step differs from eager's or passes its budget.
"""

import argparse
import copy
import ctypes
import itertools
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from workloads import BLOCKS, LIVE_WORKLOADS, WORKLOADS

import checkmate_py as cm
from checkmate_py._core.budget import format_bytes, format_seconds
from checkmate_py._measure.agreement import Reference, describe_drift
from checkmate_py._measure.trainee import Trainee, median_times_s
from checkmate_py._studies.contest import compile_within
from checkmate_py._torch.device import hardware

PLANNED = {"planned": {}, "unfused": {}, "exact": {"exact": True}, "live": {"capture": "live"}, "fused": {"fuse": True}}
DRAWS = 4  # of a model that skips layers or samples, the peak is the highest of this many steps
COMPILERS = {"partitioner": "aot_eager_decomp_partition", "inductor": "inductor", "compiled-blocks": "inductor"}


def reuse_freed_memory() -> None:
    """By default glibc maps each large block anew, and the page faults would hide what the schedule costs."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((-4, 0), (-1, -1)):  # M_MMAP_MAX, M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(option, value)


def prepare(model: nn.Module, contender: str, eager_peak_bytes: int, time_limit: float | None) -> nn.Module:
    kind, _, share = contender.partition(":")
    if kind in PLANNED:
        limit = {"time_limit": time_limit} if time_limit else {}
        cm.optimize(model, int(float(share) * eager_peak_bytes), **limit, **PLANNED[kind])
    elif kind in COMPILERS:
        compile_within(float(share or 1), model, COMPILERS[kind])
    elif kind not in ("blocks", "channels-last", "channels-last-blocks"):
        raise SystemExit(f"Unknown contender {contender!r}. See --help.")
    if kind.startswith("channels-last"):
        model.to(memory_format=torch.channels_last)
    for block in model.modules() if kind.endswith("blocks") else ():
        if type(block).__name__ in BLOCKS:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return model


def seeded(trainee: Trainee) -> Callable[[], None]:
    """Its step, with the same draws as every other contender has in that round."""
    seeds = itertools.count()

    def step() -> None:
        torch.manual_seed(seed := next(seeds))
        numpy.random.seed(seed)
        trainee.step()

    return step


def highest_peak(trainee: Trainee, draws: int) -> int:
    step = seeded(trainee)
    with trainee.undone():
        return max(hardware(trainee.device).peak_bytes(step) for _ in range(draws))


def reserved_bytes(trainee: Trainee) -> int:
    """What the caching allocator holds over a few steps, beyond the tensors that were there. This is what runs out."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        trainee.step()
    return torch.cuda.max_memory_reserved() - before


def contenders_for(model: nn.Module, usual_share: float, options: argparse.Namespace) -> list[str]:
    if options.live:
        return [f"live:{usual_share}", "blocks", "live", *options.contenders]
    if options.fused:
        return ["compiled-blocks", "fused", "unfused", "inductor:0.3", "fused", "unfused", *options.contenders]
    if not options.peers:
        return options.contenders or [f"planned:{usual_share}", "blocks"]
    is_convolutional = sum(isinstance(layer, nn.Conv2d) for layer in model.modules()) > 1
    layouts = ["channels-last", "channels-last-blocks"] if is_convolutional else []
    return ["blocks", *layouts, "inductor:0.3", "planned", *options.contenders]


def compare(name: str, options: argparse.Namespace) -> bool:
    build, usual_share = (WORKLOADS | LIVE_WORKLOADS if options.live else LIVE_WORKLOADS | WORKLOADS)[name]
    draws = 1 if name in WORKLOADS else DRAWS
    torch.manual_seed(0)
    (model, inputs), dtype = build(options.scale), getattr(torch, options.dtype)
    inputs = tuple(x.to(options.device, dtype if x.is_floating_point() else x.dtype) for x in inputs)
    eager = Trainee(model.to(options.device, dtype), inputs, {})
    reference = Reference(eager)
    trainees, peaks, notes, drifts = {"eager": eager}, {"eager": highest_peak(eager, draws)}, {"eager": ""}, {}
    for contender in contenders_for(model, usual_share, options):
        if contender == "planned":
            contender = f"planned:{min(usual_share, 100 * min(peaks.values()) // peaks['eager'] / 100)}"
        if contender in PLANNED:
            peer = next(each for each in reversed(peaks) if each.partition(":")[0] not in PLANNED)
            contender = f"{contender}:{10**6 * peaks[peer] // peaks['eager'] / 10**6}"
        torch.cuda.empty_cache()  # or the copy's weights would pin large blocks, which would count as reserved
        prepared = prepare(copy.deepcopy(model), contender, peaks["eager"], options.time_limit)
        trainee = trainees[contender] = replace(eager, model=prepared)
        start = time.perf_counter()
        outcome, first_s = trainee.outcome(), time.perf_counter() - start
        is_compiled = contender.partition(":")[0] in COMPILERS  # steering would make it run as eager
        drifts[contender], worst = reference.drift(outcome, None if is_compiled else trainee)
        notes[contender] = f"first step {first_s:3.0f} s, {describe_drift(drifts[contender], worst)}"
        peaks[contender] = highest_peak(trainee, draws)
    times = median_times_s({c: seeded(trainee) for c, trainee in trainees.items()}, options.rounds, eager.device)
    sound = True
    for contender, trainee in trainees.items():
        for schedule in cm.schedules(trainee.model)[-1:]:
            if options.verbose:
                print(schedule)
            shares = schedule.peak_bytes / peaks[contender], schedule.time_s / times[contender]
            notes[contender] += "; predicted/measured peak {:.4f}, time {:.2f}".format(*shares)
            # The machine's speed drifts between planning and now, and that cancels in the ratio to eager's step.
            notes[contender] += f", time over eager's {shares[1] * times['eager'] / schedule.eager_time_s:.2f}"
            sound &= drifts[contender] <= 1 and peaks[contender] <= schedule.budget_bytes
    for contender, trainee in trainees.items():
        memory = f"{format_bytes(peaks[contender]):>10} x{peaks[contender] / peaks['eager']:.2f}"
        if eager.device.type == "cuda":
            memory += f"  reserved {format_bytes(reserved_bytes(trainee)):>10}"
        speed = f"{format_seconds(times[contender]):>9} x{times[contender] / times['eager']:.2f}"
        print(f"{name:17}{contender:21}memory {memory}  step {speed}  {notes[contender]}", flush=True)
    return sound


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=["all", *WORKLOADS | LIVE_WORKLOADS])
    parser.add_argument("contenders", nargs="*")
    parser.add_argument("--peers", action="store_true", help="run the contenders of the table in docs/benchmarks.md")
    parser.add_argument("--live", action="store_true", help="run the contenders of the table for live capture")
    parser.add_argument("--fused", action="store_true", help="run the contenders of the table for fused kernels")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--scale", type=int, default=1, help="multiplies the batch size")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--time-limit", type=float, help="for solving, in seconds. Without it, the solver stops early")
    parser.add_argument("--verbose", action="store_true", help="print each schedule")
    options = parser.parse_args()
    reuse_freed_memory()
    with tempfile.TemporaryDirectory() as cache:
        if options.device == "cpu":  # other runs' measurements would include the page faults
            os.environ["CHECKMATE_CACHE"] = cache
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(cache, "inductor")  # so that a first step compiles
        every = LIVE_WORKLOADS if options.live else WORKLOADS
        sound = [compare(name, options) for name in (every if options.workload == "all" else [options.workload])]
    return 0 if all(sound) else 1


if __name__ == "__main__":
    sys.exit(main())
