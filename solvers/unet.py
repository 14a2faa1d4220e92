"""Plan U-Net and write data/unet.pkl. Options are those of `checkmate-py solve`, and override these."""

import sys
from pathlib import Path

from checkmate_py._cli.main import main

ROOT = Path(__file__).resolve().parents[1]

if __name__ == "__main__":
    model = f"{ROOT}/benchmarks/workloads.py:unet"
    sys.exit(main(["solve", model, "--budget", "55%", "-o", f"{ROOT}/data/unet.pkl", *sys.argv[1:]]))
