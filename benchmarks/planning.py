"""What planning costs.

python benchmarks/planning.py first-step    # by phase: with empty caches, with compiled kernels, and with a schedule
python benchmarks/planning.py lengths       # fifty sequence lengths against one, longest first
"""

import argparse
import logging
import multiprocessing
import os
import random
import re
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch
import workloads
from training import reuse_freed_memory

import checkmate_py as cm


class Phases(logging.Handler):
    """Adds up the log's lines. A phase of under two seconds has none, and a wait for kernels lies inside another."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds = Counter[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if found := re.match(r"(\w+)[^:\n]*(?<!so far): (\d+) s\b", record.getMessage()):
            self.seconds[found[1].lower()] += int(found[2])


def one_first_step(name: str) -> str:
    reuse_freed_memory()
    logging.getLogger("checkmate_py").setLevel(logging.INFO)
    logging.getLogger("checkmate_py").addHandler(phases := Phases())
    model, inputs = workloads.WORKLOADS[name][0](1)
    times = [time.perf_counter()]
    cm.optimize(model, "40%")
    for _ in range(2):
        model(*inputs).backward()
        times.append(time.perf_counter())
    parts = ", ".join(f"{phase} {seconds}" for phase, seconds in phases.seconds.items())
    return f"first step {times[1] - times[0]:5.1f} s, second {times[2] - times[1]:4.1f} s   {parts}"


def first_step(names: list[str]) -> None:
    """Each in a process of its own."""
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["NUMBA_CACHE_DIR"] = f"{folder}/kernels"
            for label, cache in (("empty caches", "a"), ("compiled kernels", "b"), ("cached schedule", "b")):
                os.environ["CHECKMATE_CACHE"] = f"{folder}/{cache}"
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    print(f"{name:14}{label:18}{pool.submit(one_first_step, name).result()}", flush=True)


def lengths() -> None:
    """Planning time is a shape's first forward, less its second."""
    model, _ = workloads.gpt2()
    cm.optimize(model, "40%")
    spent = []
    for length in (256, *random.Random(0).sample(range(16, 256), 49)):
        tokens, times = torch.randint(8192, (4, length)), []
        for _ in range(2):
            start = time.perf_counter()
            model(tokens)
            times.append(time.perf_counter() - start)
        spent.append(times[0] - times[1])
    print(
        f"one length {spent[0]:.0f} s, fifty {sum(spent):.0f} s, x{sum(spent) / spent[0]:.2f}; "
        f"{len(cm.schedules(model))} solved"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["first-step", "lengths"])
    parser.add_argument("workloads", nargs="*", default=["resnet50", "densenet121", "gpt2"], help="for first-step")
    options = parser.parse_args()
    if options.part == "first-step":
        first_step(options.workloads)
    else:
        with tempfile.TemporaryDirectory() as os.environ["CHECKMATE_CACHE"]:
            lengths()
