"""What the scripts share. The models are those of benchmarks/workloads.py."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run(name: str, budget: str) -> None:
    parser = argparse.ArgumentParser(description="Further options go to `checkmate-py solve`.", allow_abbrev=False)
    parser.add_argument("--folder", type=Path, default=ROOT / "data")
    options, further = parser.parse_known_args()
    model = f"{os.path.relpath(ROOT / 'benchmarks' / 'workloads.py')}:{name}"  # the schedule records this name
    limit = [] if any(flag.partition("=")[0] == "--memory" for flag in further) else ["--budget", budget]
    files = ["-o", options.folder / f"{name}.pkl", "--write-problem", options.folder / f"{name}.json"]
    sys.exit(subprocess.call([sys.executable, "-m", "checkmate_py", "solve", model, *limit, *files, *further]))
