"""What planning costs.

python benchmarks/planning.py first-step    # ResNet-50 with empty caches, and then in a second process
python benchmarks/planning.py lengths       # fifty sequence lengths against one, longest first
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import workloads

import checkmate_py as cm


def one_first_step() -> float:
    model, inputs = workloads.resnet50()
    start = time.perf_counter()
    cm.optimize(model, "33%")(*inputs).backward()
    return time.perf_counter() - start


def first_step() -> None:
    for label in ("empty caches", "second process"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(f"{label:16}{pool.submit(one_first_step).result():.0f} s", flush=True)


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
    with tempfile.TemporaryDirectory() as os.environ["CHECKMATE_CACHE"]:
        {"first-step": first_step, "lengths": lengths}[parser.parse_args().part]()
