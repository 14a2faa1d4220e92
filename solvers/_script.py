"""What the scripts share. The models are those of benchmarks/workloads.py."""

import argparse
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run(name: str, budget: str) -> None:
    parser = argparse.ArgumentParser(description="Further options go to `checkmate-py solve`.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path, default=ROOT / "data")
    options, further = parser.parse_known_args()
    model = [f"{ROOT / 'benchmarks' / 'workloads.py'}:{name}", "--device", options.device]
    limit = [] if any(flag.partition("=")[0] == "--memory" for flag in further) else ["--budget", budget]
    solve = ["solve", *model, *limit, "-o", options.folder / f"{name}.pkl", *further]
    for command in (solve, ["export", *model, "-o", options.folder / f"{name}.json"]):
        if code := subprocess.call([sys.executable, "-m", "checkmate_py", *command]):
            sys.exit(code)
