"""The most evidence that a GPU can give in a few minutes: the CUDA tests, and then the training table.

Every line goes to the report as it comes, so a run that is cut short keeps what it has. Later jobs matter less, and
those for which no time is left are listed as not run. The exit status is 1 if a job fails, or if the tests or the first
models do not finish.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
LEAST_JOB_S = 20
TESTS_SHARE = 0.4  # of the time

FIRST = [("resnet50", "float32"), ("llama", "bfloat16"), ("gpt2", "bfloat16")]
LATER = [("llama_long", "bfloat16"), ("unet", "float32"), ("vit", "bfloat16"), ("mobilenet_v2", "float32")]


def jobs(scale: int) -> list[list[str]]:
    def training(name: str, dtype: str, *contenders: str) -> list[str]:
        flags = ["--device=cuda", f"--scale={scale}", f"--dtype={dtype}", "--time-limit=5"]
        return ["benchmarks/training.py", name, *contenders, *flags]

    workers = [f"--numprocesses={min(os.cpu_count() or 1, 8)}"] if importlib.util.find_spec("xdist") else []
    return [
        ["-m", "pytest", "-m", "cuda", "-q", "--tb=short", *workers],
        *(training(*workload) for workload in FIRST),
        *(training(*workload, "inductor:0.3", "fused") for workload in FIRST),
        *(training(*workload) for workload in LATER),
    ]


def run(job: list[str], limit_s: float, say: Callable[[str], None]) -> str:
    """How it ended."""
    start, command = time.monotonic(), [sys.executable, "-u", *job]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        timer = threading.Timer(limit_s, os.killpg, (process.pid, signal.SIGKILL))
        timer.start()
        try:
            for line in process.stdout or ():
                say(line.rstrip())
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        finally:
            timer.cancel()
    taken_s = time.monotonic() - start
    ending = "done" if process.returncode == 0 else "OUT OF TIME" if taken_s >= limit_s else "FAILED"
    say(f"{ending} after {taken_s:.0f} s")
    return ending


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.txt"))
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--scale", type=int, default=8, help="multiplies the batch sizes")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("No CUDA GPU was found.")
    deadline, sound = time.monotonic() + 60 * options.minutes, True
    with options.output.open("w", buffering=1) as report:

        def say(line: str) -> None:
            print(line, flush=True)
            print(line, file=report)

        say(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
        for at, job in enumerate(jobs(options.scale)):
            say(f"\n$ python {' '.join(job)}")
            left_s = (deadline - time.monotonic()) * (1 if at else TESTS_SHARE)
            if at and left_s < LEAST_JOB_S:
                say(ending := "not run: no time is left")
            else:
                ending = run(job, left_s, say)
            sound &= ending == "done" or (at > len(FIRST) and ending != "FAILED")
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
