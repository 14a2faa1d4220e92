"""The host's time for a step on the null GPU, where no kernel runs, beside eager's and per-block checkpointing's.

tests/null_gpu/run .venv/bin/python benchmarks/host.py
"""

import argparse
import copy
import ctypes
import os
from functools import partial

import torch
from training import prepare
from workloads import WORKLOADS

from checkmate_py._measure.trainee import Trainee, median_times_s

ROUNDS = 100


def compare(name: str, dtype: torch.dtype, waits: ctypes.c_long) -> None:
    model, inputs = WORKLOADS[name][0](4)
    inputs = tuple(x.to("cuda", dtype if x.is_floating_point() else x.dtype) for x in inputs)
    peak_bytes = Trainee(model.to("cuda", dtype), inputs, {}).peak_bytes()
    models = {"eager": model}
    models |= {
        each: prepare(copy.deepcopy(model), each, peak_bytes, 5)
        for each in ("planned:0.9", "planned:0.4", "live:0.9", "blocks")
    }
    counts = {}

    def step(contender: str) -> None:
        before = waits.value
        models[contender](*inputs).backward()
        models[contender].zero_grad()
        counts[contender] = waits.value - before

    times = median_times_s({contender: partial(step, contender) for contender in models}, ROUNDS, torch.device("cuda"))
    for contender, time_s in times.items():
        speed = f"{1000 * time_s:5.1f} ms x{time_s / times['eager']:.2f}"
        print(f"{name:10}{contender:13}host {speed}  waits for the device {counts[contender]}", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    if "null-gpu" not in os.environ.get("LD_PRELOAD", ""):
        raise SystemExit("Run this through tests/null_gpu/run.")
    torch.backends.cuda.enable_cudnn_sdp(False)  # the null GPU cannot run these kernels
    waits = ctypes.c_long.in_dll(ctypes.CDLL(os.environ["LD_PRELOAD"]), "null_syncs")
    for name, dtype in (("resnet50", torch.float32), ("gpt2", torch.bfloat16), ("llama", torch.bfloat16)):
        compare(name, dtype, waits)


if __name__ == "__main__":
    main()
