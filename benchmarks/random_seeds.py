"""The property test on any range of seeds: random small models against eager, and against their budgets.

.venv/bin/python benchmarks/random_seeds.py 0 2000
"""

import argparse
import gc
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from fusing import fuse_everything
from haste import hurry
from properties import check_seed
from random_models import make_case

LABELS = {("auto", "trace"): "traced", ("auto", "live"): "live for want of a trace", ("live", "live"): "live as asked"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, nargs="?", help="the seed to stop before; without it, one seed's traceback")
    parser.add_argument("--fuse", choices=["compiled", "uncompiled"], help="fuse all that can be, in inexact cases")
    given = parser.parse_args()
    hurry()
    if given.fuse:
        fuse_everything(pytest.MonkeyPatch(), compiles=given.fuse == "compiled")
    gc.freeze()
    warnings.simplefilter("ignore")
    counts = Counter(dict.fromkeys([*LABELS.values(), "failed"], 0))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CHECKMATE_CACHE"] = cache
        for seed in range(given.start, given.start + 1 if given.stop is None else given.stop):
            if given.fuse and make_case(seed).is_exact:
                continue
            try:
                counts[LABELS[check_seed(seed, bool(given.fuse))]] += 1
            except Exception as error:
                counts["failed"] += 1
                summary = " ".join(f"{type(error).__name__}: {error}".split())[:300]
                print(f"seed {seed}:", traceback.format_exc() if given.stop is None else summary, flush=True)
            torch.compiler.reset()
    print(f"{counts.total()} seeds:", ", ".join(f"{count} {label}" for label, count in counts.items()))
    raise SystemExit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
