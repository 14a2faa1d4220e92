"""Measured memory, step time and agreement, beside eager and per-block checkpointing.

    python benchmarks/training.py resnet50 planned:0.4 exact:0.5 blocks

`planned:F` and `exact:F` get F times eager's measured peak. With no contender named, a workload runs at its usual
share, beside `blocks`.
"""

import argparse
import copy
import ctypes
import platform
import time
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from workloads import BLOCKS, WORKLOADS

import checkmate_py as cm
from checkmate_py._agreement import Reference, describe_drift
from checkmate_py._budget import format_bytes, format_seconds
from checkmate_py._trainee import Trainee, median_times_s


def reuse_freed_memory() -> None:
    """By default glibc maps each large block anew, and the page faults would hide what the schedule costs."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((-4, 0), (-1, -1)):  # M_MMAP_MAX, M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(option, value)


def prepare(model: nn.Module, contender: str, eager_peak_bytes: int) -> nn.Module:
    kind, _, share = contender.partition(":")
    if kind in ("planned", "exact"):
        return cm.optimize(model, int(float(share) * eager_peak_bytes), exact=kind == "exact")
    if kind != "blocks":
        raise SystemExit(f"Unknown contender {contender!r}. Use planned:F, exact:F or blocks.")
    for block in (module for module in model.modules() if type(module).__name__ in BLOCKS):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return model


def compare(name: str, options: argparse.Namespace) -> None:
    build, usual_share = WORKLOADS[name]
    torch.manual_seed(0)
    model, inputs = build(options.scale)
    eager = Trainee(model.to(options.device), tuple(tensor.to(options.device) for tensor in inputs), {})
    trainees, peaks, notes = {"eager": eager}, {"eager": eager.peak_bytes()}, {"eager": ""}
    reference = Reference(eager)
    for contender in options.contenders or [f"planned:{usual_share}", "blocks"]:
        trainee = trainees[contender] = replace(eager, model=prepare(copy.deepcopy(model), contender, peaks["eager"]))
        start = time.perf_counter()
        verdict = describe_drift(*reference.drift(trainee.outcome()))
        notes[contender] = f"first step {time.perf_counter() - start:3.0f} s, {verdict}"
    peaks |= {contender: trainee.peak_bytes() for contender, trainee in trainees.items()}
    times = median_times_s({c: trainee.step for c, trainee in trainees.items()}, options.rounds, eager.device)
    for contender, trainee in trainees.items():
        for schedule in cm.schedules(trainee.model):
            if options.verbose:
                print(schedule)
            shares = schedule.peak_bytes / peaks[contender], schedule.time_s / times[contender]
            notes[contender] += "; predicted/measured peak {:.4f}, time {:.2f}".format(*shares)
    for contender in trainees:
        memory = f"{format_bytes(peaks[contender]):>10} x{peaks[contender] / peaks['eager']:.2f}"
        speed = f"{format_seconds(times[contender]):>9} x{times[contender] / times['eager']:.2f}"
        print(f"{name:13}{contender:13}memory {memory}  step {speed}  {notes[contender]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=["all", *WORKLOADS])
    parser.add_argument("contenders", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the batch size")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--verbose", action="store_true", help="print each schedule")
    options = parser.parse_args()
    reuse_freed_memory()
    for name in WORKLOADS if options.workload == "all" else [options.workload]:
        compare(name, options)


if __name__ == "__main__":
    main()
