"""What it costs when the shape changes from step to step.

    python benchmarks/lengths.py training    # a Llama at half of its longest batch's memory, beside eager
    python benchmarks/lengths.py shapes      # a tiny model at 2,000 shapes: time, files and memory for each new one

The exit status is 1 if a step passes its budget.
"""

import argparse
import copy
import gc
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

import psutil
import torch
import transformers
from torch import Tensor, nn
from training import reuse_freed_memory
from workloads import NextTokenLoss

import checkmate_py as cm
from checkmate_py._core.budget import format_bytes, format_seconds
from checkmate_py._torch.device import hardware

WORDS, BATCH, SHORTEST, LONGEST = 4096, 4, 48, 448
MEASURED_PEAKS = 8


def llama(width: int, depth: int, device: torch.device) -> nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": depth}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_attention_heads=4, **sizes)
    return NextTokenLoss(transformers.LlamaForCausalLM(config)).train().to(device)


def step(model: nn.Module, tokens: Tensor) -> None:
    model(tokens).backward()
    model.zero_grad()


def time_s(model: nn.Module, tokens: Tensor) -> float:
    return hardware(tokens.device).time_s(lambda: step(model, tokens))


def peak_bytes(model: nn.Module, tokens: Tensor) -> int:
    step(model, tokens)
    return hardware(tokens.device).peak_bytes(lambda: step(model, tokens))


def training(given: argparse.Namespace) -> bool:
    def tokens(length: int) -> Tensor:
        return torch.randint(WORDS, (BATCH, length), device=given.device)

    rng, eager = random.Random(given.seed), llama(256, 4, given.device)
    lengths = [rng.randint(SHORTEST, LONGEST) for _ in range(given.steps or 120)]
    if given.order != "random":
        lengths.sort(reverse=given.order == "falling")
    budget = peak_bytes(eager, tokens(LONGEST)) // 2
    largest = (tokens(LONGEST),) if given.largest else None
    planned = cm.optimize(copy.deepcopy(eager), budget, largest=largest, capture=given.capture)
    first, *later = ((time_s(eager, batch), time_s(planned, batch)) for batch in map(tokens, lengths))
    eagers, ours = zip(*later, strict=True)
    share = max(peak_bytes(planned, tokens(n)) for n in (LONGEST, *rng.sample(lengths, MEASURED_PEAKS))) / budget
    print(f"first step, at length {lengths[0]}: {format_seconds(first[1])}")
    print(f"the other {len(later)} steps: {sum(ours) / sum(eagers):.2f} of eager's time")
    print(f"the longest of them: {max(ours) / statistics.mean(eagers):.1f} of eager's mean step")
    print(f"highest peak: {share:.3f} of the budget, with {len(cm.schedules(planned))} schedules")
    return share <= 1


def shapes(given: argparse.Namespace) -> bool:
    """A shape's own cost is its first step, less its second."""
    model, process = cm.optimize(llama(16, 1, given.device), "1GiB", capture=given.capture), psutil.Process()
    every = [(batch, length) for batch in range(2, 22) for length in range(3, 113)]
    order, costs, known, resident = random.Random(given.seed).sample(every, given.steps or 2000), [], [], []
    for at, shape in enumerate(order):
        tokens = torch.randint(WORDS, shape, device=given.device)
        first_s, second_s = (hardware(given.device).time_s(lambda x=tokens: step(model, x)) for _ in range(2))
        costs.append(first_s - second_s), known.append(second_s)
        if at in (len(order) // 2, len(order) - 1):
            gc.collect()
            resident.append(process.memory_info().rss)
    new, usual = (format_seconds(statistics.median(each)) for each in (costs, known))
    files = sum(path.is_file() for path in Path(os.environ["CHECKMATE_CACHE"]).rglob("*"))
    print(f"a new shape costs {new}, where a step takes {usual} (medians)")
    print(f"{len(order)} shapes leave {files} files in the cache and {len(cm.schedules(model))} schedules")
    print(f"the second half of them adds {format_bytes(max(resident[1] - resident[0], 0))} to the process")
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["training", "shapes"])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--order", choices=["random", "rising", "falling"], default="random")
    parser.add_argument("--largest", action="store_true", help="declare the longest batch")
    parser.add_argument("--capture", choices=["auto", "trace", "live"], default="auto")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    reuse_freed_memory()
    with tempfile.TemporaryDirectory() as os.environ["CHECKMATE_CACHE"]:
        sys.exit(not {"training": training, "shapes": shapes}[arguments.part](arguments))
