"""The time of `max_batch`, over that of one `plan` at the batch that it finds. The target is at most 2.

python benchmarks/max_batch.py [NAME ...]

Each runs in a process of its own, with an empty cache.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from workloads import WORKLOADS

import checkmate_py as cm
from checkmate_py._solvers import warm_up

MEMORY = {"resnet50": "640MiB", "gpt2": "512MiB", "unet": "320MiB"}


def search(name: str) -> tuple[int, str, float]:
    model, inputs = WORKLOADS[name][0](1)
    start = time.perf_counter()
    limit = cm.max_batch(model, inputs, memory=MEMORY[name])
    return limit.batch, str(limit), time.perf_counter() - start


def plan(name: str, batch: int) -> float:
    model, inputs = WORKLOADS[name][0](1)
    inputs = tuple(x[torch.arange(batch) % len(x)] for x in inputs)
    start = time.perf_counter()
    cm.plan(model, inputs, memory=MEMORY[name], optimizer="adamw")
    return time.perf_counter() - start


def afresh(work: Callable[..., Any], *args: Any) -> Any:
    with (
        tempfile.TemporaryDirectory() as os.environ["CHECKMATE_CACHE"],
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(work, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(MEMORY)}")
    names = parser.parse_args().names or MEMORY
    warm_up()
    for name in names:
        batch, summary, search_s = afresh(search, name)
        print(f"{name}\n{summary}", flush=True)
        plan_s = afresh(plan, name, batch)
        print(f"time      {search_s:.0f} s, and one plan {plan_s:.0f} s: x{search_s / plan_s:.2f}\n", flush=True)


if __name__ == "__main__":
    main()
