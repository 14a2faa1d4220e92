"""Every solver on a folder of published problems, as shares of the published times.

    python benchmarks/published.py FOLDER --solvers auto rotor dtr

The folder holds problem files and a cases.json that maps each one's name to a list of
{"label", "budget", "published_time"}. docs/benchmarks.md says where they come from. `auto-no-ilp` is `auto`
with local search alone.
"""

import argparse
import json
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import checkmate_py as cm
from checkmate_py._solvers import SOLVERS, warm_up

SOLVERS["auto-no-ilp"] = replace(SOLVERS["auto"], run=partial(SOLVERS["auto"].run, uses_programs=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--solvers", nargs="+", default=["auto"])
    parser.add_argument("--names", nargs="+")
    parser.add_argument("--labels", nargs="+")
    parser.add_argument("--time-limit", type=float, default=30)
    options = parser.parse_args()
    graphs = json.loads((options.folder / "cases.json").read_text())
    if unknown := [name for name in options.names or [] if name not in graphs]:
        parser.error(f"--names: cases.json has no {', '.join(unknown)}. It has {', '.join(graphs)}.")
    labels = dict.fromkeys(case["label"] for name in options.names or graphs for case in graphs[name])
    if unknown := [label for label in options.labels or [] if label not in labels]:
        parser.error(f"--labels: those graphs have no {', '.join(unknown)}. They have {', '.join(labels)}.")
    cases = [
        (name, case)
        for name, listed in graphs.items()
        for case in listed
        if name in (options.names or [name]) and case["label"] in (options.labels or [case["label"]])
    ]
    warm_up()
    for solver in options.solvers:
        shares, gaps, seconds = [], [], []
        for name, case in cases:
            problem, start = cm.load_problem(options.folder / f"{name}.json"), time.perf_counter()
            try:
                solution = cm.solve(problem, case["budget"], solver=solver, time_limit=options.time_limit)
                shares.append(solution.time / case["published_time"])
                gaps.append(solution.gap)
                result = f"{shares[-1]:.4f}  gap {solution.gap:6.1%}  {solution.status}"
            except cm.BudgetTooSmall as refusal:
                result = refusal.status
            except cm.CheckmateError:
                result = "too large"
            seconds.append(time.perf_counter() - start)
            print(f"{solver:15}{name:21}{case['label']:7}{seconds[-1]:4.0f} s  {result}", flush=True)
        summary = [f"solved {len(shares)} of {len(cases)}"]
        if shares:
            summary += [f"mean {statistics.geometric_mean(shares):.4f}", f"worst {max(shares):.4f}"]
            summary += [f"median gap {statistics.median(gaps):.2%}", f"slowest {max(seconds):.0f} s"]
        print(f"{solver}: {', '.join(summary)}", flush=True)


if __name__ == "__main__":
    main()
