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
    parser.add_argument("-o", "--output", type=Path, help="the schedule, in place of FOLDER/NAME.pkl")
    options, further = parser.parse_known_args()
    model = f"{os.path.relpath(ROOT / 'benchmarks' / 'workloads.py')}:{name}"  # the schedule records this name
    limit = [] if any(flag.partition("=")[0] == "--memory" for flag in further) else ["--budget", budget]
    schedule = options.output or options.folder / f"{name}.pkl"
    problem = schedule.with_suffix(".problem.json" if schedule.suffix.lower() == ".json" else ".json")
    files = ["-o", schedule, "--write-problem", problem]
    sys.exit(subprocess.call([sys.executable, "-m", "checkmate_py", "solve", model, *limit, *files, *further]))
