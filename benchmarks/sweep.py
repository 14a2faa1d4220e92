"""PyTorch's own samples of its ops and modules, through `optimize` at "min", in both captures. See docs/sweep.md.

python benchmarks/sweep.py results.jsonl                  # goes on where an earlier run stopped
python benchmarks/sweep.py results.jsonl nn.GRU cumsum    # runs these again
"""

import argparse
import gc
import json
import logging
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import haste
import torch
import torch_samples

FAULTS = ("refused", "differs", "crashed")


def start_worker() -> None:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    haste.hurry()
    torch_samples.entries()
    gc.freeze()


def sweep(name: str, setting: str, most: int | None, seed: int) -> dict[str, Any]:
    samples, count = torch_samples.samples_of(name, setting, most, seed)
    rows = torch_samples.outcomes(samples, setting)
    torch.compiler.reset()
    return {"samples": count, "rows": rows}


def new_worker() -> ProcessPoolExecutor:
    """An op that kills its process must not end the sweep."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_worker)


def read(path: Path) -> dict[tuple[str, str], dict[str, Any]]:
    """The last result of each op in each setting."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {(result["name"], result["setting"]): result for result in map(json.loads, lines)}


def report(results: dict[tuple[str, str], dict[str, Any]]) -> int:
    """Prints the faults and the counts, and returns the number of faults."""
    counts: dict[tuple[str, str], Counter[str]] = {}
    for (_, setting), result in results.items():
        for sample, capture, outcome, word in result["rows"]:
            counts.setdefault((setting, capture), Counter())[outcome] += 1
            if outcome in FAULTS:
                print(f"{sample}, {setting}, {capture}: {outcome}. {word}")
    outcomes = (*torch_samples.GOOD, *torch_samples.APART, *FAULTS)
    print(f"| setting | capture | run | of | {' | '.join(outcomes)} |\n{'|---' * (4 + len(outcomes))}|")
    for (setting, capture), count in counts.items():
        total = sum(result["samples"] for key, result in results.items() if key[1] == setting)
        figures = " | ".join(f"{n:,}" for n in (count.total(), total, *(count[outcome] for outcome in outcomes)))
        print(f"| {setting} | {capture} | {figures} |")
    return sum(count[outcome] for count in counts.values() for outcome in FAULTS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a file that gets a line for each op and setting")
    parser.add_argument("names", nargs="*", help="ops and modules to run, whether or not the file has them")
    parser.add_argument("--settings", nargs="+", choices=torch_samples.SETTINGS, default=list(torch_samples.SETTINGS))
    parser.add_argument("--most", type=int, help="take a seeded choice of this many samples of each op")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - set(torch_samples.entries()):
        parser.error(f"PyTorch has no samples with gradients for {', '.join(sorted(unknown))}")
    done = {} if options.names else read(options.results)
    tasks = [(name, setting) for setting in options.settings for name in options.names or torch_samples.entries()]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CHECKMATE_CACHE"] = cache
        worker = new_worker()
        for name, setting in (task for task in tasks if task not in done):
            try:
                result = worker.submit(sweep, name, setting, options.most, options.seed).result()
            except Exception as error:
                worker.shutdown()
                result, worker = {"samples": 1, "rows": [(name, "auto", "crashed", repr(error))]}, new_worker()
            with options.results.open("a") as file:
                print(json.dumps({"name": name, "setting": setting, **result}), file=file)
        worker.shutdown()
    return int(report(read(options.results)) > 0)


if __name__ == "__main__":
    sys.exit(main())
