"""Savings that need no recomputation.

python benchmarks/static.py freeze     # ResNet-50, beside eager under no_grad
python benchmarks/static.py sharing    # offsets and buffers against the liveness peak, on the schedules in data/
python benchmarks/static.py arena      # page faults and step time with and without an arena, with glibc's defaults
"""

import argparse
import multiprocessing
import resource
import statistics
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import workloads
from training import reuse_freed_memory

import checkmate_py as cm
from checkmate_py._core.budget import format_bytes, format_seconds
from checkmate_py._measure.trainee import Trainee, median_times_s
from checkmate_py._torch.device import hardware

WARM_UP, ROUNDS = 2, 9
CONTENDERS = "eager", "planned", "arena"


def freeze(device: torch.device) -> None:
    reuse_freed_memory()
    model, (images, _) = workloads.resnet50()
    net, images = model.net.eval().to(device), images.to(device)
    frozen = cm.freeze(net, images)
    with torch.no_grad():
        steps = {"eager": lambda: net(images), "frozen": lambda: frozen(images)}
        error = (frozen(images) - net(images)).norm() / net(images).norm()
        times = median_times_s(steps, ROUNDS, device)
        for name, step in steps.items():
            speed = f"{format_seconds(times[name])} x{times[name] / times['eager']:.2f}"
            print(f"{name:8}peak {format_bytes(hardware(device).peak_bytes(step))}  step {speed}")
    print(f"relative difference {error:.1e}")


def sharing(device: torch.device) -> None:
    for path in sorted((Path(__file__).parents[1] / "data").glob("*.pkl")):
        found = {method: cm.share_buffers(cm.load(path), method=method) for method in ("greedy", "dp", "arena")}
        bound, alone = found["arena"].lower_bound_bytes, found["arena"].unshared_bytes
        shares = "  ".join(f"{method} x{each.shared_bytes / bound:.3f}" for method, each in found.items())
        print(f"{path.stem:13}bound {format_bytes(bound):>10}  unshared x{alone / bound:4.1f}  {shares}")


def _train_alone(name: str, label: str, device: torch.device, pipe: Connection) -> None:
    """Answers each request with one step's seconds and page faults, and the bytes that CUDA has reserved."""
    torch.manual_seed(0)
    model, inputs = workloads.WORKLOADS[name][0](1)
    if label != "eager":
        cm.optimize(model, "40%", arena=label == "arena", time_limit=10)
    trainee = Trainee(model.to(device), tuple(tensor.to(device) for tensor in inputs), {})
    while pipe.recv():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        time_s = hardware(device).time_s(trainee.step)
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        pipe.send((time_s, faults, torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0))


def _in_turn(name: str, device: torch.device, rounds: int) -> list[list[tuple[float, int, int]]]:
    """Each contender has a process, and so a heap, of its own. They take their steps in turn."""
    spawn, pipes = multiprocessing.get_context("spawn"), []
    for label in CONTENDERS:
        ours, theirs = spawn.Pipe()
        spawn.Process(target=_train_alone, args=(name, label, device, theirs), daemon=True).start()
        theirs.close()  # or a contender that dies would be waited for without end
        pipes.append(ours)

    def step(pipe: Connection) -> tuple[float, int, int]:
        pipe.send(True)
        return pipe.recv()

    rows = [[step(pipe) for pipe in pipes] for _ in range(rounds)]
    for pipe in pipes:
        pipe.send(False)
    return rows


def arena(device: torch.device) -> None:
    for name in ("resnet50", "mobilenet_v2", "gpt2"):
        _in_turn(name, device, 1)  # fills the cache, so that profiling leaves no room in the measured heaps
        rows = _in_turn(name, device, WARM_UP + ROUNDS)[WARM_UP:]
        for at, label in enumerate(CONTENDERS):
            share = statistics.median(row[at][0] / row[0][0] for row in rows)
            faults = statistics.mean(row[at][1] for row in rows)
            reserved = f"  {format_bytes(rows[-1][at][2])} reserved" if device.type == "cuda" else ""
            print(f"{name:14}{label:9}step x{share:.2f}  {faults:8.0f} page faults{reserved}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["freeze", "sharing", "arena"])
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    {"freeze": freeze, "sharing": sharing, "arena": arena}[options.part](options.device)
