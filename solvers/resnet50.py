"""Plan ResNet-50 and write data/resnet50.pkl. Options are those of `checkmate-py solve`, and override these."""

import sys
from pathlib import Path

from checkmate_py._cli.main import main

ROOT = Path(__file__).resolve().parents[1]

if __name__ == "__main__":
    model = f"{ROOT}/benchmarks/workloads.py:resnet50"
    sys.exit(main(["solve", model, "--budget", "40%", "-o", f"{ROOT}/data/resnet50.pkl", *sys.argv[1:]]))
