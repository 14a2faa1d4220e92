"""Plan VGG-16 and write data/vgg16.pkl. Options are those of `checkmate-py solve`, and override these."""

import sys
from pathlib import Path

from checkmate_py._cli.main import main

ROOT = Path(__file__).resolve().parents[1]

if __name__ == "__main__":
    model = f"{ROOT}/benchmarks/workloads.py:vgg16"
    sys.exit(main(["solve", model, "--budget", "80%", "-o", f"{ROOT}/data/vgg16.pkl", *sys.argv[1:]]))
