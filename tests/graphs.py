"""Small problems, and answers for them that are found without the solvers."""

import heapq
import itertools
import random

from checkmate_py._core.problem import problem_from_data


def variant(name, inputs, outputs, time=1.0, **more):
    return {"name": name, "inputs": list(inputs), "outputs": list(outputs), "time": time, **more}


def problem_data(values, results, ops):
    return {
        "format": "checkmate-problem",
        "version": 1,
        "name": "test",
        "values": values,
        "results": results,
        "ops": ops,
    }


def chain_data(length, size=100):
    """A forward chain f0..fn, whose backward step g_i reads g_(i+1) and f_i."""
    values = {f"{kind}{i}": size for kind in "fg" for i in range(length)}
    ops = [{"name": f"f{i}", "variants": [variant("v", [f"f{i - 1}"] * (i > 0), [f"f{i}"])]} for i in range(length)]
    for i in reversed(range(length)):
        reads = [f"f{i}"] + [f"g{i + 1}"] * (i + 1 < length)
        ops.append({"name": f"g{i}", "once": True, "variants": [variant("v", reads, [f"g{i}"])]})
    return problem_data(values, ["g0"], ops)


def layers_data(sizes, times=None):
    """Layer i makes f_i. Its backward g_i reads the layer's input and output, and g_(i+1)."""
    count, times = len(sizes), times or [1.0] * len(sizes)
    values = {f"f{i}": size for i, size in enumerate(sizes)} | {f"g{i}": 0 for i in range(count + 1)}
    ops = [
        {"name": f"f{i}", "variants": [variant("v", [f"f{i - 1}"] * (i > 0), [f"f{i}"], times[i])]}
        for i in range(count)
    ]
    loss = variant("v", [], [f"g{count}"], 0.0)
    ops.append({"name": "loss", "kind": "boundary", "once": True, "variants": [loss]})
    for i in reversed(range(count)):
        reads = [f"f{i - 1}"] * (i > 0) + [f"f{i}", f"g{i + 1}"]
        ops.append({"name": f"g{i}", "once": True, "variants": [variant("v", reads, [f"g{i}"], 0.0)]})
    return problem_data(values, ["g0"], ops)


def layers(sizes, times=None):
    return problem_from_data(layers_data(sizes, times))


def chain(length, size=100):
    return problem_from_data(chain_data(length, size))


def random_problem(seed, count):
    """With workspaces, overwrites, second outputs, `once` ops, and optional ops that pack and remake values."""
    rng = random.Random(seed)
    values, ops, main = {}, [], []

    def time():
        return float(rng.randint(1, 9))

    for i in range(count):
        name = f"v{i}"
        values[name] = rng.choice([0, 10, 40, 40, 40, 80])
        inputs = sorted(set(main[-1:] + rng.sample(main, min(len(main), rng.randint(0, 2)))))
        if i > count / 2:
            inputs = sorted({*inputs, main[count - 1 - i]})
        variants = [variant("plain", inputs, [name], time(), workspace=rng.choice([0, 0, 30]))]
        if rng.random() < 0.3:
            variants.append(variant("lean", inputs, [name], variants[0]["time"] + time()))
        if (same := [v for v in inputs if values[v] == values[name]]) and rng.random() < 0.6:
            variants.append(variant("in-place", inputs, [name], time(), overwrites=rng.choice(same)))
        if rng.random() < 0.25:
            values[f"{name}.small"] = 5
            variants.append(variant("with-small", inputs, [name, f"{name}.small"], time()))
        if small := [v for v in inputs if f"{v}.small" in values]:
            variants.append(
                variant("from-small", [f"{v}.small" if v == small[0] else v for v in inputs], [name], time())
            )
        ops.append({"name": name, "once": rng.random() < 0.25, "variants": variants})
        if f"{name}.small" not in values and rng.random() < 0.2:
            values[f"{name}.small"] = 5
            for suffix, read, made in (("pack", name, f"{name}.small"), ("unpack", f"{name}.small", name)):
                ops.append(
                    {"name": f"{name}.{suffix}", "optional": True, "variants": [variant("v", [read], [made], time())]}
                )
        main.append(name)
    return problem_from_data(problem_data(values, main[-1:], ops))


def fastest_in_any_order(problem, budget):
    """Dijkstra over (ops that have run, values held). None if nothing fits."""
    required = frozenset(op.name for op in problem.ops if not op.optional)
    tie = itertools.count()
    queue, settled = [(0.0, next(tie), frozenset(), frozenset())], set()
    while queue:
        time, _, ran, held = heapq.heappop(queue)
        if (ran, held) in settled:
            continue
        settled.add((ran, held))
        if ran >= required and held >= set(problem.results):
            return time
        for value in held:
            heapq.heappush(queue, (time, next(tie), ran, held - {value}))
        for op in problem.ops:
            for v in () if op.once and op.name in ran else op.variants:
                after = held - {v.overwrites} | set(v.outputs)
                if held >= set(v.inputs) and sum(problem.values[name] for name in after) + v.workspace <= budget:
                    now_ran = ran | {op.name} if op.once or not op.optional else ran
                    heapq.heappush(queue, (time + v.time, next(tie), now_ran, after))
    return None
