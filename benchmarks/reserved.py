"""How much more than its tensors a run needs from CUDA's allocator. The margin of `memory=` is chosen from this.

tests/null_gpu/run .venv/bin/python benchmarks/reserved.py [NAME ...]

Each model trains with AdamW and accumulation, at fixed and at changing sizes, with a `memory=` that leaves its usual
share of eager's peak to the pass. It is planned and trained under a cap of that size. The columns are over the most
that was allocated: the most that is reserved without a cap, the limit, and the smallest cap under which the same
schedules still train. Set PYTORCH_ALLOC_CONF for other settings. The exit status is 1 if a model fails at its limit.
"""

import argparse
import gc
import logging
import multiprocessing
import random
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
import workloads
from torch import Tensor, nn

import checkmate_py as cm
from checkmate_py._measure.trainee import Trainee
from checkmate_py._torch.device import hardware

STEPS, PASSES, SIZES = 6, 2, 5
CAP_STEP = 0.02
MIB = 2**20


def llama_wide(scale: int) -> workloads.Workload:
    """Half a billion weights, which with their gradients and the optimizer's state take most of the memory."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "vocab_size": 32000}
    with torch.device("cuda"):
        return workloads.llama(scale, batch=1, length=1024, num_hidden_layers=8, **sizes)


MODELS = workloads.WORKLOADS | {"llama_wide": (llama_wide, 0.4)}


def cap(nbytes: float) -> None:
    torch.cuda.set_per_process_memory_fraction(min(nbytes / torch.cuda.mem_get_info()[1], 1.0))


def cut(inputs: Sequence[Tensor], share: float) -> list[Tensor]:
    """Tokens get a shorter length, and images a smaller batch."""
    dim = 1 if inputs[0].ndim == 2 else 0
    return [x.narrow(dim, 0, int(share * x.shape[dim])).contiguous().cuda() for x in inputs]


def train(model: nn.Module, optimizer: torch.optim.Optimizer, inputs: Sequence[Tensor], shares: list[float]) -> bool:
    """From an empty cache and without the optimizer's state. False if the memory runs out."""
    model.zero_grad()
    optimizer.state.clear()
    hardware(torch.device("cuda")).on_backward_thread(int)  # it may still hold a failed backward's error
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        for count, share in enumerate(shares, 1):
            model(*cut(inputs, share)).backward()
            if count % PASSES == 0:
                optimizer.step()
                optimizer.zero_grad()
    except torch.OutOfMemoryError:
        return False
    return True


def limit_for(model: nn.Module, inputs: Sequence[Tensor], share: float) -> int:
    device, weight_bytes = hardware(torch.device("cuda")), sum(weight.nbytes for weight in model.parameters())
    device.set_up_libraries()
    pass_bytes = share * Trainee(model, tuple(batch := cut(inputs, 1)), {}).peak_bytes()
    needed = device.allocated_bytes() + 3 * weight_bytes + max(pass_bytes, 1.25 * weight_bytes)
    del batch
    limit = int(needed)
    while limit - device.margin_bytes(limit) < needed:
        limit += MIB
    return limit


def study(name: str, options: argparse.Namespace) -> bool:
    torch.backends.cuda.enable_cudnn_sdp(False)  # the null GPU cannot run these kernels
    logging.getLogger("checkmate_py").setLevel(logging.ERROR)
    model, inputs = MODELS[name][0](options.scale)
    model, inputs = model.to("cuda", torch.bfloat16 if inputs[0].ndim == 2 else None), [x.cpu() for x in inputs]
    optimizer, rng = torch.optim.AdamW(model.parameters()), random.Random(options.seed)
    sizes = [1, *(rng.uniform(0.4, 1) for _ in range(SIZES - 1))]
    runs = {"changing": [rng.choice(sizes) for _ in range(STEPS * PASSES - 1)] + [1], "fixed": [1] * 3 * PASSES}
    limit, holds = limit_for(model, inputs, MODELS[name][1]), True
    cm.optimize(model, memory=limit, optimizer=optimizer, capture=options.capture, time_limit=1)
    for kind, shares in runs.items():
        trains = partial(train, model, optimizer, inputs, shares)
        cap(limit)
        holds &= (is_trained := trains())
        cap(float("inf"))
        trains()
        allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        smallest = limit / allocated
        while is_trained and smallest - CAP_STEP > 1:
            cap((smallest - CAP_STEP) * allocated)
            if not trains():
                break
            smallest -= CAP_STEP
        figures = f"{allocated / MIB:9.0f} MiB {reserved / allocated:9.2f} {limit / allocated:6.2f}"
        print(f"{name:17}{kind:9}{figures} {f'{smallest:13.2f}' if is_trained else ' OUT OF MEMORY'}", flush=True)
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--scale", type=int, default=8, help="multiplies the batch sizes")
    parser.add_argument("--capture", default="auto")
    parser.add_argument("--seed", type=int, default=0, help="of the sizes")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("Run this on a GPU, or through tests/null_gpu/run.")
    print(f"{'model':17}{'sizes':9}{'allocated':>13} {'reserved':>9} {'limit':>6} {'smallest cap':>13}", flush=True)
    holds = True
    for name in options.names or MODELS:  # each in a new process, as a tight run switches the allocator
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            holds &= pool.submit(study, name, options).result()
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
