"""Savings that need no recomputation.

python benchmarks/static.py freeze     # ResNet-50, beside eager under no_grad
python benchmarks/static.py sharing    # offsets and buffers against the liveness peak, on the schedules in data/
python benchmarks/static.py arena      # page faults and step time with and without an arena, with glibc's defaults
"""

import argparse
import copy
import resource
from dataclasses import replace
from pathlib import Path

import torch
import workloads
from training import reuse_freed_memory

import checkmate_py as cm
from checkmate_py._budget import format_bytes, format_seconds
from checkmate_py._device import backend
from checkmate_py._trainee import Trainee, median_times_s

ROUNDS = 9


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
            print(f"{name:8}peak {format_bytes(backend(device).peak_bytes(step))}  step {speed}")
    print(f"relative difference {error:.1e}")


def sharing(device: torch.device) -> None:
    for path in sorted((Path(__file__).parents[1] / "data").glob("*.pkl")):
        found = {method: cm.share_buffers(cm.load(path), method=method) for method in ("greedy", "dp", "arena")}
        bound, alone = found["arena"].lower_bound_bytes, found["arena"].unshared_bytes
        shares = "  ".join(f"{method} x{each.shared_bytes / bound:.3f}" for method, each in found.items())
        print(f"{path.stem:13}bound {format_bytes(bound):>10}  unshared x{alone / bound:4.1f}  {shares}")


def arena(device: torch.device) -> None:
    for name in ("mobilenet_v2", "gpt2"):
        model, inputs = workloads.WORKLOADS[name][0](1)
        eager = Trainee(model.to(device), tuple(tensor.to(device) for tensor in inputs), {})
        trainees = {"eager": eager}
        for label in ("planned", "arena"):
            trainees[label] = replace(
                eager, model=cm.optimize(copy.deepcopy(model), "40%", arena=label == "arena", time_limit=10)
            )
            trainees[label].step()
        times = median_times_s({label: trainee.step for label, trainee in trainees.items()}, 5, device)
        for label, trainee in trainees.items():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            trainee.step()
            cost = f"{resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before:8} page faults"
            if device.type == "cuda":
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
                trainee.step()
                cost = f"{format_bytes(torch.cuda.max_memory_reserved())} reserved"
            print(
                f"{name:14}{label:9}step {format_seconds(times[label])} x{times[label] / times['eager']:.2f}  {cost}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["freeze", "sharing", "arena"])
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    {"freeze": freeze, "sharing": sharing, "arena": arena}[options.part](options.device)
