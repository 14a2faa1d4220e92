"""How planning grows with the graph.

    python benchmarks/scale.py growth    # time at equal quality, and the planner's memory, from 1,000 to 10,000 ops
    python benchmarks/scale.py models    # DenseNet-121, DenseNet-201 and a 48-layer transformer at 33%
    python benchmarks/scale.py limits    # the time spent against `time_limit`, from 500 to 200,000 ops

`growth` stacks residual blocks with made-up costs. In the `alike` graphs all blocks have one shape; in the `varied`
ones no two do, so nothing can be solved once and reused.
"""

import argparse
import itertools
import multiprocessing
import random
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import psutil

import checkmate_py as cm
from checkmate_py._core.problem import Op, Variant
from checkmate_py._solvers import SOLVERS, eager_cost, eager_peak_bytes, warm_up

BUDGET = "33%"
WORK = (100, 200, 400, 800, 1600)
EQUAL_QUALITY = 1.005  # a schedule's time over eager's may be this many times the small graph's best
MIB = 2**20
NO_TIME_S = 1e-6


def residual_stack(ops: int, varied: bool) -> cm.Problem:
    rng = random.Random(0)
    values, forward, backward = {"x0": MIB}, [Op("x0", (Variant("default", (), ("x0",), 1.0),))], []

    def op(name: str, inputs: list[str], size: int, cost: float, pointwise: bool = False, once: bool = False) -> Op:
        values[name] = size
        cost *= rng.uniform(0.95, 1.05)
        variants = [Variant("default", tuple(inputs), (name,), cost)]
        if pointwise:
            variants.append(Variant("in-place", tuple(inputs), (name,), cost, overwrites=inputs[0]))
        return Op(name, tuple(variants), once)

    blocks = ops // 12
    for at in range(blocks):
        wide = 4 * MIB + (1024 * rng.randint(-1024, 1024) if varied else 0)
        x, norm, up, act, down = (f"{kind}{at}" for kind in ("x", "norm", "up", "act", "down"))
        grad = f"dx{at + 1}"
        forward += [
            op(norm, [x], MIB, 0.2),
            op(up, [norm], wide, 2),
            op(act, [up], wide, 0.5, pointwise=True),
            op(down, [act], MIB, 2),
            op(f"x{at + 1}", [down, x], MIB, 0.1, pointwise=True),
        ]
        backward += [
            op(f"dx{at}", [f"dbranch{at}", grad], MIB, 0.1, pointwise=True, once=True),
            op(f"dbranch{at}", [f"dnorm{at}", x], MIB, 0.4, once=True),
            op(f"dnorm{at}", [f"dup{at}"], MIB, 2, once=True),
            op(f"dw_up{at}", [f"dup{at}", norm], MIB // 32, 2, once=True),
            op(f"dup{at}", [f"dact{at}", up], wide, 0.7, pointwise=True, once=True),
            op(f"dact{at}", [grad], wide, 2, once=True),
            op(f"dw_down{at}", [grad, act], MIB // 32, 2, once=True),
        ]
    loss = op(f"dx{blocks}", [f"x{blocks}"], MIB, 1, once=True)
    results = tuple(name for name in values if name.startswith("dw"))
    return cm.Problem("stack", values, results, (*forward, loss, *reversed(backward)))


def one_solve(ops: int, varied: bool, work: int) -> tuple[float, float, float]:
    """The schedule's time over eager's, the seconds to plan it, and the MiB that planning added to the process."""
    cm.solve(residual_stack(120, varied), BUDGET, work=10)  # loads the compiled code
    problem = residual_stack(ops, varied)
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    solution = cm.solve(problem, BUDGET, work=work)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return solution.time / eager_cost(problem).time, seconds, (peak - before) / MIB


def in_new_process(*arguments: int) -> tuple[float, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(one_solve, *arguments).result()


def growth() -> None:
    for varied in (False, True):
        kind, target, rows = (
            "varied" if varied else "alike",
            EQUAL_QUALITY * in_new_process(1000, varied, WORK[-1])[0],
            [],
        )
        for ops in (1000, 10_000):
            for work in WORK:
                quality, seconds, memory = in_new_process(ops, varied, work)
                if quality <= target:
                    break
            rows.append((seconds, memory))
            reached = "" if quality <= target else "  SHORT of equal quality"
            print(
                f"{kind:7}{ops:6} ops  work {work:4}  step x{quality:.4f}  {seconds:5.1f} s  {memory:4.0f} MiB{reached}"
            )
        print(f"{kind:7}growth: time x{rows[1][0] / rows[0][0]:.1f}, memory x{rows[1][1] / rows[0][1]:.1f}", flush=True)


def chain(ops: int) -> cm.Problem:
    """Layers of one op each, all alike."""

    def op(name: str, *inputs: str, once: bool = False) -> Op:
        return Op(name, (Variant("default", inputs, (name,), 1.0),), once)

    last = ops // 2 - 1
    forward = [op("f0"), *(op(f"f{at + 1}", f"f{at}") for at in range(last))]
    backward = [op(f"g{at}", f"f{at}", *[f"g{at + 1}"] * (at < last), once=True) for at in range(last, -1, -1)]
    return cm.Problem("chain", {each.name: MIB for each in forward + backward}, ("g0",), (*forward, *backward))


def timed(problem: cm.Problem, budget: int | str, **options: object) -> str:
    start = time.perf_counter()
    try:
        solution = cm.solve(problem, budget, **options)
        ending = f"{solution.status}, {solution.budget_bytes // MIB} MiB, time {solution.time:.0f}"
    except cm.BudgetTooSmall as refusal:
        ending = f"{refusal.status}, smallest {refusal.smallest // MIB} MiB"
    except cm.CheckmateError:
        ending = "too large for this solver"
    return f"{time.perf_counter() - start:6.2f} s  {ending}"


def limits(sizes: list[int], solvers: list[str], time_limits: list[float]) -> None:
    """A limit of next to nothing shows the fixed cost."""
    warm_up()
    for problem in (each for ops in sizes for each in (chain(ops), residual_stack(ops, varied=False))):
        budgets = {"33%": eager_peak_bytes(problem) // 3, "1 byte": 1}
        for solver, limit, (label, budget) in itertools.product(solvers, time_limits, budgets.items()):
            spent = timed(problem, budget, solver=solver, time_limit=limit)
            print(
                f"{problem.name:6}{len(problem.ops):7} ops  {solver:15}{label:7} limit {limit:<6g}{spent}", flush=True
            )


def models() -> None:
    import torch
    import torchvision

    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    for name, model, x in (
        ("densenet121", torchvision.models.densenet121(), torch.randn(4, 3, 128, 128)),
        ("densenet201", torchvision.models.densenet201(), torch.randn(4, 3, 128, 128)),
        ("transformer48", torch.nn.TransformerEncoder(layer, 48), torch.randn(4, 256, 128)),
    ):
        problem = cm.extract(model, (x,))
        eager, start = eager_cost(problem), time.perf_counter()
        solution = cm.solve(problem, BUDGET)
        shares = (
            f"memory x{solution.peak_bytes / eager.peak_bytes:.2f}  step x{solution.time / eager.time:.3f} (predicted)"
        )
        print(
            f"{name:14}{len(problem.ops):5} ops  {shares}  gap {solution.gap:.1%}  {time.perf_counter() - start:.0f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["growth", "models", "limits"])
    parser.add_argument("--ops", nargs="+", type=int, default=[500, 5000, 50_000, 200_000], help="for limits")
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=["auto", "dtr"], help="for limits")
    parser.add_argument("--time-limits", nargs="+", type=float, default=[NO_TIME_S, 2, 10], help="for limits")
    given = parser.parse_args()
    parts = {"growth": growth, "models": models, "limits": lambda: limits(given.ops, given.solvers, given.time_limits)}
    parts[given.part]()
